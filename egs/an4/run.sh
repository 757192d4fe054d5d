#!/usr/bin/env bash
# Train and test on CMU AN4.
config=tdnn
source "$(dirname "$0")/../common.sh"

prepare_corpus an4
run_recipe --lexicon "$output_directory/corpus/lexicon.txt" --lm "$corpus/etc/an4.lm"
