"""A script that test_fault_tolerance.py starts on two ranks with torchrun.

`transcribe MODEL_DIRECTORY AUDIO_DIRECTORY` uses the library inside a user's process group.
`raise` makes one rank of the library's process group fail while the other is busy.
"""

import atexit
import os
import sys
import time
from pathlib import Path

import torch

import fsa_train as ft
from fsa_train.common import distributed

BLOCKING_SECONDS = 600  # This exceeds the test's timeout.


def transcribe_in_user_group(model_directory, audio_directory):
    """Transcribe a different file on each rank, and print its utterance id and hypothesis."""
    torch.distributed.init_process_group("gloo")
    audio_path = Path(audio_directory, f"test{torch.distributed.get_rank()}.wav")
    (hypothesis,) = ft.Recognizer.load(model_directory, device="cpu").transcribe([audio_path])
    # A single write keeps the lines of the two ranks from interleaving.
    os.write(1, f"{audio_path.stem} {hypothesis}\n".encode())
    torch.distributed.destroy_process_group()


def raise_on_rank_one():
    """Raise on rank 1, under a teardown and an exit handler that block."""
    # Gloo's teardown returns immediately. These stubs imitate NCCL's, which waits for all ranks.
    torch.distributed.destroy_process_group = lambda: time.sleep(BLOCKING_SECONDS)
    atexit.register(time.sleep, BLOCKING_SECONDS)
    with distributed.open_process_group():
        if distributed.get_rank() == 1:
            raise ZeroDivisionError("only rank 1 fails")
        time.sleep(BLOCKING_SECONDS)


if __name__ == "__main__":
    if sys.argv[1] == "transcribe":
        transcribe_in_user_group(*sys.argv[2:])
    else:
        raise_on_rank_one()
