#!/usr/bin/env bash
# Train and test on a directory with LibriSpeech's layout. The default configuration is `full` if
# the directory contains train-clean-100, and otherwise `small`.
config=auto
source "$(dirname "$0")/../common.sh"

if [[ $config == "$recipe_directory/conf/auto.toml" ]]; then
  config=$recipe_directory/conf/small.toml
  [[ ! -d $corpus/train-clean-100 ]] || config=$recipe_directory/conf/full.toml
fi
prepare_corpus librispeech
run_recipe
