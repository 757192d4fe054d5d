"""The commands of `fsa-train`, with their arguments and options.

Each command imports its implementation when it runs, so that `--help` does not load torch. The CLI
reference in the manual is generated from the docstrings and help texts in this module.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fsa_train.cli import parameters
from fsa_train.cli.parameters import CORPUS_FORMATS, MODEL_HELP, TEXT_FORMAT
from fsa_train.common.errors import InputError

app = typer.Typer(
    help="Train speech recognisers with sequence objectives, and decode with them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command("demo")
def run_demo(
    output_directory: Annotated[
        Path | None,
        Option(
            "--out",
            metavar="DIR",
            help="The directory for the model and the results. The default is exp/demo, or the "
            "first of exp/demo-2, exp/demo-3 and so on that does not hold a different run.",
        ),
    ] = None,
    scorer: parameters.Scorer = None,
    objective: parameters.Objective = None,
    engine: parameters.Engine = None,
    device: parameters.Device = None,
    num_epochs: parameters.NumEpochs = None,
    seed: parameters.Seed = None,
    stage: parameters.Stage = 1,
    stop_stage: parameters.StopStage = 5,
    assignments: parameters.Assignments = None,
) -> None:
    """Train and test on a built-in corpus of synthetic speech.

    This is the run command with a small built-in recipe, so it needs no data or downloads.
    """
    from fsa_train.cli import training

    overrides = training.SettingOverrides(
        scorer=scorer,
        objective=objective,
        engine=engine,
        device=device,
        num_epochs=num_epochs,
        seed=seed,
        assignments=assignments or (),
    )
    training.run_training(
        training.DEMO_RECIPE, overrides, output_directory, first_stage=stage, last_stage=stop_stage
    )


@app.command("run")
def run_recipe(
    output_directory: Annotated[
        Path,
        Option(
            "--out",
            metavar="DIR",
            help="The directory for the features, the checkpoints, the model and the results.",
        ),
    ],
    recipe: Annotated[
        Path | None, Argument(metavar="[RECIPE.toml]", help=parameters.RECIPE_HELP)
    ] = None,
    train: Annotated[
        Path | None,
        Option(
            metavar="CORPUS",
            help="The training corpus, which is required unless the recipe sets data.train. "
            + CORPUS_FORMATS,
        ),
    ] = None,
    test: Annotated[
        Path | None,
        Option(
            metavar="CORPUS",
            help="The corpus that the final WER is measured on. It is required unless the recipe "
            "sets data.test.",
        ),
    ] = None,
    dev: Annotated[
        Path | None,
        Option(
            metavar="CORPUS",
            help="The corpus that the decoding weights are tuned on. By default, a part of the "
            "training corpus is held out.",
        ),
    ] = None,
    lexicon: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A pronunciation lexicon, with lines of the form WORD PHONE PHONE ... Without "
            "one, the units are characters.",
        ),
    ] = None,
    lm: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The ARPA language model for decoding. By default, an n-gram is estimated from "
            "the training transcripts.",
        ),
    ] = None,
    scorer: parameters.Scorer = None,
    objective: parameters.Objective = None,
    engine: parameters.Engine = None,
    device: parameters.Device = None,
    num_epochs: parameters.NumEpochs = None,
    seed: parameters.Seed = None,
    stage: parameters.Stage = 1,
    stop_stage: parameters.StopStage = 5,
    assignments: parameters.Assignments = None,
) -> None:
    """Train a model, tune its decoding and print the test WER.

    Repeating the command resumes from the last checkpoint, and skips the stages whose inputs are
    unchanged. To use several GPUs, start it with torchrun.
    """
    from fsa_train.cli import training

    overrides = training.SettingOverrides(
        train=train,
        dev=dev,
        test=test,
        lexicon=lexicon,
        lm=lm,
        scorer=scorer,
        objective=objective,
        engine=engine,
        device=device,
        num_epochs=num_epochs,
        seed=seed,
        assignments=assignments or (),
    )
    training.run_training(
        recipe, overrides, output_directory, first_stage=stage, last_stage=stop_stage
    )


@app.command("check")
def check_corpora(
    train: Annotated[
        Path, Argument(metavar="CORPUS", help=f"The training corpus to validate. {CORPUS_FORMATS}")
    ],
    test: Annotated[
        Path | None,
        Option(
            metavar="CORPUS",
            help="A test corpus to validate too. Audio that it shares with the other corpora is "
            "reported.",
        ),
    ] = None,
    dev: Annotated[
        Path | None,
        Option(
            metavar="CORPUS",
            help="A dev corpus to validate too. Audio that it shares with the other corpora is "
            "reported.",
        ),
    ] = None,
    lexicon: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A pronunciation lexicon. The training words that it lacks are reported.",
        ),
    ] = None,
    recipe: Annotated[Path | None, Option(metavar="FILE", help=parameters.RECIPE_HELP)] = None,
    scorer: parameters.Scorer = None,
    assignments: parameters.Assignments = None,
) -> None:
    """Validate corpora and list every error and warning.

    It reads all the audio, and applies the checks of a run's first stage. The exit status is 1 if
    there is any error or warning.
    """
    from fsa_train.cli import training

    overrides = training.SettingOverrides(
        train=train,
        dev=dev,
        test=test,
        lexicon=lexicon,
        scorer=scorer,
        assignments=assignments or (),
    )
    problem_count = training.check_corpora(recipe, overrides)
    raise typer.Exit(1 if problem_count else 0)


@app.command("transcribe")
def transcribe_files(
    model: Annotated[Path, Argument(metavar="DIR", help=MODEL_HELP)],
    audio: Annotated[
        list[str],
        Argument(metavar="AUDIO...", help="The audio files. Each is decoded as one utterance."),
    ],
    conversation: Annotated[
        bool,
        Option(
            "--conversation",
            help="Treat the files as consecutive utterances of one conversation, so that a scorer "
            "that uses history receives the preceding files with each one.",
        ),
    ] = False,
    same_speaker: Annotated[
        bool,
        Option(
            "--same-speaker",
            help="Treat the files as one speaker's. If they total two minutes, a model whose "
            "run selected adaptation adapts to that speaker.",
        ),
    ] = False,
    scorer: parameters.PluginScorer = None,
    engine: parameters.Engine = None,
    device: parameters.Device = None,
) -> None:
    """Transcribe audio files with a trained model.

    For each file, it prints a line with the path, a tab and the recognised words.
    """
    from fsa_train.engine.backends import use_engine
    from fsa_train.inference.recognizer import Recognizer

    with use_engine(engine or "native"):
        recognizer = Recognizer.load(model, scorer, device or "auto")
        hypotheses = recognizer.transcribe(audio, conversation, same_speaker)
    for path, hypothesis in zip(audio, hypotheses, strict=True):
        print(f"{path}\t{hypothesis}")


@app.command("decode")
def decode_corpus(
    output_directory: parameters.ResultsDirectory,
    model: Annotated[
        Path | None, Argument(metavar="[DIR]", help=f"{MODEL_HELP} Omit it with --scores.")
    ] = None,
    corpus: Annotated[
        Path | None,
        Argument(
            metavar="[CORPUS]",
            help=f"The corpus to decode, which need not have transcripts. {CORPUS_FORMATS} Omit it "
            "with --scores.",
        ),
    ] = None,
    scores: parameters.ScoresFile = None,
    lang: parameters.LangDirectory = None,
    graph: parameters.GraphFile = None,
    frame_shift: parameters.ScoresFrameShift = None,
    text: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help=f"The reference transcripts, {TEXT_FORMAT} By default, those of the corpus are "
            "used, if it has any.",
        ),
    ] = None,
    rescore_lm: parameters.RescoringLm = None,
    lm_scale: parameters.LmScale = None,
    word_penalty: parameters.WordPenalty = None,
    search_beam: parameters.SearchBeam = None,
    output_beam: parameters.OutputBeam = None,
    max_active: parameters.MaxActive = None,
    method: parameters.Method = None,
    adaptation: parameters.Adaptation = None,
    lattice_format: parameters.LatticeFormat = "native",
    scorer: parameters.PluginScorer = None,
    engine: parameters.Engine = None,
    device: parameters.Device = None,
) -> None:
    """Decode a corpus into lattices, hypotheses and a report.

    Give either DIR and CORPUS, or another system's scores with --scores, --lang, --graph and
    --frame-shift. The command writes hyp.txt, hyp.ctm, the word lattices, words.txt, measures.json
    and report.html. If there are references, it also writes the WER files.
    """
    from fsa_train.cli import decoding

    arguments = decoding.DecodeArguments(
        output_directory=output_directory,
        model_directory=model,
        corpus_path=corpus,
        scores_path=scores,
        lang_directory=lang,
        graph_path=graph,
        frame_shift=frame_shift,
        references_path=text,
        rescoring_lm_path=rescore_lm,
        lm_scale=lm_scale,
        word_penalty=word_penalty,
        search_beam=search_beam,
        output_beam=output_beam,
        max_active=max_active,
        method=method,
        adaptation=adaptation,
        lattice_format=lattice_format,
        scorer=scorer,
        engine=engine or "native",
        device=device or "auto",
    )
    decoding.run_decoding(arguments)


@app.command("align")
def align_corpus(
    model: Annotated[Path, Argument(metavar="DIR", help=MODEL_HELP)],
    corpus: Annotated[
        Path,
        Argument(metavar="CORPUS", help=f"The corpus to align, with transcripts. {CORPUS_FORMATS}"),
    ],
    output_directory: parameters.ResultsDirectory,
    scorer: parameters.PluginScorer = None,
    engine: parameters.Engine = None,
    device: parameters.Device = None,
) -> None:
    """Align transcripts with audio to get word and phone times.

    The command writes words.ctm, phones.ctm, and a Praat TextGrid for each utterance. It names
    every utterance that it cannot align, and fails only if it can align none.
    """
    from fsa_train.cli import decoding

    decoding.run_alignment(
        model_directory=model,
        corpus_path=corpus,
        output_directory=output_directory,
        scorer=scorer,
        engine=engine or "native",
        device=device or "auto",
    )


@app.command("analyze")
def analyze_lattices(
    lattices: Annotated[
        list[Path],
        Argument(
            metavar="LATTICES...",
            help="The lattice files, or directories that contain them. They may be in the native "
            "format, Kaldi's format or HTK's SLF.",
        ),
    ],
    output_directory: parameters.ResultsDirectory,
    text: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help=f"The reference transcripts, {TEXT_FORMAT} The default is ref.txt in the "
            "directory of the first lattices, if it exists.",
        ),
    ] = None,
    words: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The symbol table for the word ids of Kaldi lattices. The default is words.txt "
            "in the directory of each lattice file, if it exists.",
        ),
    ] = None,
    utt2spk: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The speaker of each utterance, in lines of the form ID SPEAKER. The default is "
            "utt2spk in the directory of the first lattices, if it exists.",
        ),
    ] = None,
    acoustic_scale: Annotated[
        float,
        Option(
            metavar="X",
            help="The factor that multiplies the acoustic scores. Kaldi lattices usually need 0.1.",
        ),
    ] = 1.0,
    frame_shift: Annotated[
        float,
        Option(
            metavar="X",
            help="The duration of a frame in seconds, for lattice files that do not store it.",
        ),
    ] = 0.01,
    keep_case: parameters.CaseSensitiveScoring = False,
) -> None:
    """Measure stored lattices and write a report on them.

    The command writes measures.json and report.html, with the lattices' density and expected
    errors. If there are references, it adds the WER, the oracle WER and the calibration of the
    word confidences.
    """
    from fsa_train.cli import decoding

    decoding.run_analysis(
        lattice_paths=lattices,
        output_directory=output_directory,
        references_path=text,
        words_path=words,
        speakers_path=utt2spk,
        acoustic_scale=acoustic_scale,
        frame_shift=frame_shift,
        keep_case=keep_case,
    )


@app.command("lm")
def estimate_lm(
    texts: Annotated[
        list[Path],
        Argument(metavar="TEXT...", help="The text files, with one sentence on each line."),
    ],
    output_path: Annotated[
        Path,
        Option(
            "--out",
            metavar="FILE",
            help="The ARPA file to write. It is compressed if its name ends in .gz. An existing "
            "file is replaced only if it is empty or is an ARPA model.",
        ),
    ],
    order: Annotated[int, Option(metavar="N", help="The order of the n-gram model.")] = 3,
    prune: Annotated[
        float,
        Option(
            metavar="X",
            help="The threshold of entropy pruning, such as 1e-7. An n-gram is removed if that "
            "raises the perplexity by less than this fraction. The value 0 disables pruning.",
        ),
    ] = 0.0,
    prose: Annotated[
        bool,
        Option(
            "--prose",
            help="Split the text into sentences at full stops, and not at line breaks. "
            "Punctuation is removed.",
        ),
    ] = False,
    keep_case: Annotated[
        bool,
        Option(
            "--keep-case",
            help="Keep the letter case and punctuation of words. By default, words are converted "
            "to lower case and their punctuation is removed.",
        ),
    ] = False,
) -> None:
    """Estimate an ARPA language model from plain text.

    The model is an n-gram with Kneser-Ney smoothing.
    """
    from fsa_train.cli.lm_output import check_lm_output
    from fsa_train.lm.text_corpus import make_lm

    check_lm_output(output_path)
    make_lm(texts, output_path, order, prune, prose, keep_case)


@app.command("score")
def score_hypotheses(
    references_path: Annotated[
        Path, Argument(metavar="REF", help=f"The reference transcripts, {TEXT_FORMAT}")
    ],
    hypotheses_path: Annotated[
        Path, Argument(metavar="HYP", help="The hypotheses, in the same form and for the same ids.")
    ],
    keep_case: parameters.CaseSensitiveScoring = False,
) -> None:
    """Print the word error rate of hypotheses against references.

    The output includes a 95% confidence interval, from a bootstrap over the utterances.
    """
    from fsa_train.common.files import read_table
    from fsa_train.evaluation.wer import WordErrors

    def read_transcripts(path: Path) -> dict[str, str]:
        return {utterance_id: text for utterance_id, (_, text) in read_table(path).items()}

    references = read_transcripts(references_path)
    hypotheses = read_transcripts(hypotheses_path)
    print(WordErrors.from_texts(references, hypotheses, keep_case=keep_case))


def main() -> None:
    """Run the command in `sys.argv`. Invalid input or an I/O error gives a message and status 1."""
    try:
        app(prog_name="fsa-train")
    except (InputError, OSError) as error:
        print(f"fsa-train: error: {error}", file=sys.stderr)
        sys.exit(1)
