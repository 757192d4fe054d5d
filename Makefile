# Every target installs its dependencies, into .venv or .envs.
.PHONY: setup demo docs test test-slow test-bounds test-k2 test-kaldi test-extractors test-gpu test-sanitizer test-gpu-host gpu-wheels lint lock clean
.PHONY: bench bench-lattices bench-objectives bench-scorers bench-trained
.DELETE_ON_ERROR:

PYTHON := .venv/bin/python
UV := $(or $(shell command -v uv),.envs/uv/bin/uv)
export K2_PYTHON ?= $(CURDIR)/.envs/k2/bin/python
GPU_PYTHON ?= $(if $(wildcard .venv/ready),$(PYTHON),python3)
SANITIZER ?= $(or $(shell command -v compute-sanitizer),$(wildcard $(or $(CUDA_HOME),/usr/local/cuda)/bin/compute-sanitizer))

# One worker process per core, each with one BLAS and OpenMP thread.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 K2_PYTHON= $(PYTHON) -m pytest --numprocesses auto --dist loadfile

# $(call create_environment,DIRECTORY,VERSION): uv finds or downloads that Python version, with
# conda-forge as the fallback.
define create_environment
	rm -rf $1
	$(UV) venv --quiet --python $2 $1 || micromamba create -qy -p $(CURDIR)/$1 -c conda-forge python=$2
endef

setup: .venv/ready

demo: .venv/ready
	.venv/bin/fsa-train demo

docs: .venv/ready
	$(PYTHON) local/generate_docs.py

test: .venv/ready
	$(PARALLEL_PYTEST) -m 'not slow and not gpu'

test-slow: .venv/ready
	$(PARALLEL_PYTEST) -m 'slow or gpu'

# numba checks every array index. The GPU tests are excluded, as they add no numba kernels.
test-bounds: .venv/ready
	NUMBA_BOUNDSCHECK=1 $(PARALLEL_PYTEST) -m 'not gpu'

test-k2: .venv/ready .envs/k2/ready
	$(PYTHON) -m pytest -m k2

test-kaldi: .venv/ready .envs/kaldi/conda-meta
	KALDI_BIN=$(KALDI)/bin $(PYTHON) -m pytest -m kaldi

test-extractors: .venv/ready .envs/extractors/ready
	PYTHONPATH=$(CURDIR)/.envs/extractors $(PYTHON) -c 'import torch, kaldifeat, torchaudio'
	PYTHONPATH=$(CURDIR)/.envs/extractors $(PYTHON) -m pytest -m extractors

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# GRAPH: a denominator graph as OpenFst text with Kaldi's labels. Default: a synthetic one.
# TRAINED: a directory with a model's den.fst.txt and scores.npz. Default: simulated ones.
# AN4: the directory of that corpus, for the epoch benchmark. Default: the demo's corpus.
# ONLY: the names of the sections to run. Default: all.
bench: .venv/ready .envs/k2/ready .envs/torchaudio/ready $(addprefix .envs/kaldi/,denominator decoder lattices)
	PYTHONPATH=.envs/torchaudio $(PYTHON) -m benchmarks.cpu $(if $(GRAPH),--graph $(GRAPH)) $(if $(TRAINED),--trained $(TRAINED)) $(if $(AN4),--an4 $(AN4)) $(ONLY)

# RUN: the output directory of a run of egs/librispeech with its wav2vec2 configuration. LM: an ARPA file.
bench-lattices: .venv/ready .envs/k2/ready .envs/kaldi/decoder
	$(PYTHON) -m benchmarks.lattices $(RUN) $(LM)

# RUN: the output directory of a trained run.
bench-objectives: .venv/ready
	$(PYTHON) -m benchmarks.objectives $(RUN)

# RUNS: the output directories of trained runs.
bench-trained: .venv/ready .envs/k2/ready
	$(PYTHON) -m benchmarks.trained_losses $(RUNS)

# This uses the GPU host's older torch, because the sru package does not import on the latest.
bench-scorers: .envs/gpu-host/ready
	$(UV) pip install --quiet --python .envs/gpu-host --no-deps sru ninja
	PATH=$(CURDIR)/.envs/gpu-host/bin:$$PATH python -m benchmarks.scorers

# This needs a GPU but no network: packages that the host's Python lacks are installed from .whl.
test-gpu:
	$(GPU_PYTHON) -c 'import torch; assert torch.cuda.is_available(), "no GPU"'
	$(if $(wildcard .whl/*.whl),python3 -m pip install -q --no-index --no-deps --upgrade --target .envs/site .whl/*.whl)
	PYTHONPATH=$(CURDIR)/.envs/site $(GPU_PYTHON) -m benchmarks.gpu $(if $(GRAPH),--graph $(GRAPH))
	$(call run_gpu_tests,$(GPU_PYTHON),.envs/site,cuda,)
	$(if $(SANITIZER),$(MAKE) test-sanitizer,@echo 'compute-sanitizer was not found: set SANITIZER to its path')
	PYTHONPATH=$(CURDIR)/.envs/site $(GPU_PYTHON) -m benchmarks.scorers --device cuda

# Without torch's caching allocator, each tensor is an allocation whose bounds are checked.
test-sanitizer:
	PYTHONPATH=$(CURDIR)/.envs/site PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		$(or $(SANITIZER),compute-sanitizer) --tool memcheck --error-exitcode 1 --report-api-errors no \
		$(GPU_PYTHON) -m pytest -m gpu tests/engine/test_gpu_kernels.py tests/scorers/test_scorer_equations.py \
		-k 'not sm_90 and not large_batch and not exact_or_nan'

gpu-wheels:
	rm -rf .whl
	python3 -m pip download -q --no-deps --only-binary=:all: --python-version 3.12 -d .whl \
		$(foreach glibc,2_17 2_24 2_27 2_28,--platform manylinux_$(glibc)_x86_64) \
		--platform manylinux2014_x86_64 -r requirements/gpu-carried.txt

# This tests the GPU host's older versions of Python, torch and Triton, without a GPU.
test-gpu-host: .envs/gpu-host/ready
	$(call run_gpu_tests,.envs/gpu-host/bin/python,.,cpu,--num-epochs 1)

# $(call run_gpu_tests,PYTHON,SITE_DIRECTORY,DEVICE,DEMO_OPTIONS)
define run_gpu_tests
	PYTHONPATH=$(CURDIR)/$2 $1 -m pytest -m gpu
	rm -rf .envs/demo
	PYTHONPATH=$(CURDIR)/$2 $1 -m fsa_train demo --out .envs/demo --device $3 $4
endef

lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --no-annotate --python-version 3.14 \
		--group dev --extra pretrained pyproject.toml --output-file requirements/dev.txt

clean:
	rm -rf .venv .envs .whl

.envs/uv/bin/uv:
	python3 -m venv .envs/uv
	.envs/uv/bin/pip install --quiet uv

.venv/ready: pyproject.toml requirements/dev.txt .python-version | $(UV)
	$(call create_environment,.venv,$(shell cat .python-version))
	$(UV) pip install --quiet --python .venv --compile-bytecode --requirements requirements/dev.txt --editable .
	touch $@

.envs/k2/ready: requirements/k2.txt | $(UV)
	$(call create_environment,.envs/k2,3.11)
	$(UV) pip install --quiet --python .envs/k2 --no-deps --require-hashes --requirements $<
	$(UV) pip install --quiet --python .envs/k2 --compile-bytecode torch==1.13.1 'numpy<2' graphviz
	touch $@

.envs/gpu-host/ready: requirements/gpu-host.txt requirements/gpu-carried.txt | $(UV)
	$(call create_environment,.envs/gpu-host,3.12)
	$(UV) pip install --quiet --python .envs/gpu-host --compile-bytecode --requirements requirements/gpu-host.txt
	$(UV) pip install --quiet --python .envs/gpu-host --no-deps --requirements requirements/gpu-carried.txt
	touch $@

.envs/extractors/ready: local/install_extractors.sh .venv/ready
	UV=$(UV) $< $(PYTHON) $(@D)
	touch $@

.envs/torchaudio/ready: .venv/ready
	$(UV) pip install --quiet --python .venv --no-deps --target $(@D) torchaudio
	touch $@

KALDI := $(CURDIR)/.envs/kaldi

.envs/kaldi/conda-meta:
	micromamba create -qy -p $(KALDI) -c conda-forge 'kaldi=*=cpu*'

$(addprefix .envs/kaldi/,denominator decoder lattices): .envs/kaldi/%: benchmarks/kaldi_%.cc benchmarks/kaldi_arcs.h | .envs/kaldi/conda-meta
	$(CXX) -O2 -w -std=c++17 -DHAVE_OPENBLAS -DOPENFST_VER=10804 -I$(KALDI)/include -I$(KALDI)/include/kaldi \
		$< -o $@ -L$(KALDI)/lib -Wl,-rpath,$(KALDI)/lib \
		$(addprefix -lkaldi-,chain cudamatrix decoder lat hmm tree fstext matrix util base) -lfst
