#!/usr/bin/env bash
# Compare six scorers at six signal-to-noise ratios. Requires --noise DIR.
config=small
source "$(dirname "$0")/../common.sh"

run_experiment compare_in_noise
