# Each run.sh sources this file after setting `config` to the name of its default configuration.
# It parses the flags that all recipes share into `corpus`, `output_directory` and `config`, collects
# the other arguments in `options`, and sets `python` to an interpreter that has fsa_train.
set -euo pipefail

recipe_directory=$(cd "$(dirname "$0")" && pwd)
repository_root=$recipe_directory/../..
usage="usage: $0 --corpus DIR --out DIR [--config NAME] [--stage N] [--stop-stage N] [fsa-train run's options]"

corpus=''
output_directory=''
options=()
while (($#)); do
  case $1 in
    --corpus=* | --out=* | --config=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --corpus) corpus=${2:?$usage} && shift 2 ;;
    --out) output_directory=${2:?$usage} && shift 2 ;;
    --config) config=${2:?$usage} && shift 2 ;;
    -h | --help) echo "$usage" && exit ;;
    *) options+=("$1") && shift ;;
  esac
done
[[ $corpus && $output_directory ]] || { echo "$usage" >&2 && exit 2; }
[[ -f $config ]] || config=$recipe_directory/conf/$config.toml

# Use the active environment if it has the package. Otherwise, set up the checkout's .venv.
python=python3
if ! "$python" -I -c 'import fsa_train' 2>/dev/null; then
  make -s -C "$repository_root" setup
  python=$repository_root/.venv/bin/python
fi

# Runs local/prepare_$1.py, which writes Kaldi data directories into $output_directory/corpus.
prepare_corpus() {
  "$python" "$repository_root/local/write_corpus.py" "$1" "$corpus" "$output_directory"
}

# Trains and tests on those data directories. The user's flags come last, so they take precedence.
run_recipe() {
  local data_directory=$output_directory/corpus
  exec "$python" -m fsa_train run "$config" --out "$output_directory" \
    --train "$data_directory/train" --dev "$data_directory/dev" --test "$data_directory/test" \
    "$@" ${options[@]+"${options[@]}"}
}

# Runs the experiment driver local/$1.py, which trains several models and prints a results table.
run_experiment() {
  exec "$python" "$repository_root/local/$1.py" --corpus "$corpus" --out "$output_directory" \
    --config "$config" ${options[@]+"${options[@]}"}
}
