#!/usr/bin/env bash
# Measure how well an RTN's graphs identify related utterances.
# Pass --pairs FILE to use your own labels.
config=small
source "$(dirname "$0")/../common.sh"

run_experiment find_relations
