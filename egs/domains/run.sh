#!/usr/bin/env bash
# Compare experts and their mixtures on seen and unseen domains.
# Requires --noise DIR and --rooms DIR.
config=small
source "$(dirname "$0")/../common.sh"

run_experiment compare_mixtures
