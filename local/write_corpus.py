"""Run a corpus preparation script, replacing only the files that an earlier run of it wrote."""

import argparse
import importlib
import sys
from pathlib import Path

from fsa_train.common.errors import InputError
from fsa_train.common.output_directory import OutputDirectory

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the NAME in prepare_NAME.py, such as an4")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out", type=Path, help="the data directories are written to OUT/corpus")
    arguments = parser.parse_args()
    script = importlib.import_module(f"prepare_{arguments.name}")
    try:
        outputs = OutputDirectory(arguments.out)
        with outputs.lock(), outputs.replace_group("corpus") as staging:
            script.prepare_corpus(arguments.corpus, staging / "corpus")
    except InputError as error:
        sys.exit(f"error: {error}")
