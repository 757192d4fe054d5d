"""Scorers, that is, acoustic models, with one model in each file.

A scorer maps features or samples to a score for each class at each frame. The built-in scorers are
registered here rather than in `registry`, because the mixtures import `registry` to look up their
experts. Python runs this file before any other in the package, so the registry is always complete.
"""

from fsa_train.scorers.conformer import Conformer
from fsa_train.scorers.gmm import Gmm
from fsa_train.scorers.hatmm import Hatmm
from fsa_train.scorers.lhi import Lhi
from fsa_train.scorers.lstm import Lstm
from fsa_train.scorers.pretrained import Pretrained
from fsa_train.scorers.radmm import Radmm
from fsa_train.scorers.registry import register_scorers
from fsa_train.scorers.rppu import Rppu
from fsa_train.scorers.rrn import Rrn
from fsa_train.scorers.rtn import Rtn
from fsa_train.scorers.sru import Sru
from fsa_train.scorers.tdnn import Tdnn
from fsa_train.scorers.vsru import Vsru

register_scorers(
    Tdnn, Conformer, Lstm, Sru, Vsru, Rrn, Rppu, Rtn, Radmm, Lhi, Hatmm, Gmm, Pretrained
)
