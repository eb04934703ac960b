# Each target sets up what it needs: Debian's packages, a virtual environment and the build.

# Outside the checkout, because PyTorch is several gigabytes and every checkout can share it.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rlshm
VENV ?= $(CACHE)/venv
PEERS ?= $(CACHE)/peers
PYTHON ?= /usr/bin/python3
# OFF leaves out the GPU plug-ins even where the toolkit is installed.
CUDA ?= ON

PACKAGES := gcc libc6-dev cmake ninja-build pkg-config python3-dev python3-venv ca-certificates strace dpkg-dev file iproute2 groff-base \
	liburing-dev libhwloc-dev libnuma-dev libcriterion-dev libxxhash-dev libjansson-dev libzstd-dev liblz4-dev
CONFIGURE := cmake -G Ninja --log-level=WARNING -DRLSHM_PYTHON=ON -DRLSHM_TESTS=ON \
	-DPython_EXECUTABLE=$(VENV)/bin/python
RUN := PYTHONPATH=$(CURDIR)/build/python:$(CURDIR)/tools $(VENV)/bin/python
C_FILES = $(shell find . -path ./build -prune -o -name '.?*' -prune -o \( -name '*.[ch]' -o -name '*.cu' \) -print)
# What the build has compiled, which without the CUDA toolkit is not all.
BUILT = sed -n 's|^ *"file": "$(CURDIR)/\(.*\.c\)",*$$|\1|p' build/compile_commands.json | sort -u
tests_named = $(wildcard $(1:%=tests/*/test_%.py))
# For the tests that do without the fixtures of tests/conftest.py.
by_themselves = --confcutdir=$(1) $(1)
# One more than two cores, since many tests wait.
PARALLEL := -n 3 --dist worksteal
OR_NONE_CHOSEN = $(if $(ARGS),|| test $$? = 5)
# Makes the virtual environment $(1) from tools/$(2), unless it was made from the same.
environment = cmp -s tools/$(2) $(1)/$(2) || { $(PYTHON) -m venv $(1) && $(1)/bin/pip install -r tools/$(2) && cp tools/$(2) $(1); }
GPU_PYTHON ?= $(or $(wildcard $(VENV)/bin/python),python3)

.PHONY: build environment wheel deb demo test test-long test-sanitized test-threads test-models test-mutations test-packages \
	test-minimum test-vllm test-gpu test-vm chaos soak build-fuzzers fuzz bench bench-mirror docs lint format clean

build: environment
	$(CONFIGURE) -B build -DRLSHM_CUDA=$(CUDA)
	cmake --build build

environment:
	@tools/install-packages $(PACKAGES)
	@$(call environment,$(VENV),requirements.txt)

demo: build
	$(RUN) examples/cartpole.py $(ARGS)

test: build
	build/tests/c_tests
	$(RUN) -m pytest $(PARALLEL) -m "not alone and not long" $(ARGS) $(OR_NONE_CHOSEN)
	$(RUN) -m pytest -m alone $(ARGS) $(OR_NONE_CHOSEN)

test-long: build
	$(RUN) -m pytest $(PARALLEL) -m long $(ARGS)

# Python is not built with ASan, so the runtime is preloaded, and leaks are looked for in the C tests only.
test-sanitized: environment
	$(CONFIGURE) -B build/sanitized -DRLSHM_CUDA=$(CUDA) -DRLSHM_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=RelWithDebInfo
	cmake --build build/sanitized
	ASAN_OPTIONS=leak_check_at_exit=0 build/sanitized/tests/c_tests
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=$(CURDIR)/build/sanitized/python $(VENV)/bin/python -m pytest $(PARALLEL) -m "not unsanitized and not alone and not long" $(ARGS)

# Any report fails it, also one from a supervisor. ThreadSanitizer needs its own layout of addresses.
# By default it sleeps a second at each exit, which a test of many supervisors cannot afford.
# A suppression matches only if the history is long enough to hold the earlier stack.
THREAD_TESTS := checkpoints checkpoint_faults groups jobs queues restart spill store tables weights
test-threads: export TSAN_OPTIONS := suppressions=$(CURDIR)/tests/races.supp log_path=$(CURDIR)/build/threads/report \
	die_after_fork=0 report_thread_leaks=0 exitcode=0 atexit_sleep_ms=0 history_size=5
test-threads: environment
	$(CONFIGURE) -B build/threads -DRLSHM_CUDA=OFF -DRLSHM_SANITIZE=thread -DCMAKE_BUILD_TYPE=RelWithDebInfo -DCMAKE_C_FLAGS=-Wno-tsan
	setarch -R cmake --build build/threads
	rm -f build/threads/report.*
	setarch -R env OMP_NUM_THREADS=1 LD_PRELOAD=$$(gcc -print-file-name=libtsan.so) PYTHONPATH=$(CURDIR)/build/threads/python \
		$(VENV)/bin/python -m pytest $(PARALLEL) -m "not unsanitized" $(call tests_named,$(THREAD_TESTS)) $(ARGS)
	! grep -s SUMMARY build/threads/report.* | sort -k2 | uniq -f1 | grep .

test-models: environment
	@tools/install-packages spin
	$(VENV)/bin/python -m pytest -v $(call by_themselves,tests/models) $(ARGS)

test-mutations: environment
	$(VENV)/bin/python tests/mutations.py $(ARGS)

# With the oldest releases that pyproject.toml admits.
test-minimum: build
	@$(call environment,$(CACHE)/minimum,requirements-minimum.txt)
	PYTHONPATH=$(CURDIR)/build/python $(CACHE)/minimum/bin/python -m pytest \
		$(call tests_named,arrays datasets groups modules sb3 shared tables values weights) $(ARGS)

# vLLM pins a PyTorch of its own, and takes 9 GB.
test-vllm: build
	@$(call environment,$(CACHE)/vllm,requirements-vllm.txt)
	PYTHONPATH=$(CURDIR)/build/python $(CACHE)/vllm/bin/python -m pytest $(call by_themselves,tests/vllm_plugin) $(ARGS)

test-packages: build wheel deb
	@tools/install-packages mmdebstrap git
	$(VENV)/bin/python -m pytest -v $(call by_themselves,tests/packages) $(ARGS)

# It carries every library that it needs, but for the driver's and NCCL.
DIST ?= dist
wheel: environment
	rm -rf build/wheel $(DIST)/rlshm-*.whl
	$(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH=$(VENV)/bin:$$PATH auditwheel repair --exclude libcuda.so.1 --exclude libnccl.so.2 -w $(DIST) build/wheel/*.whl
	$(VENV)/bin/python tools/packaging/add_notices.py $(DIST)/rlshm-*.whl

# With a wheel in dist/, this needs only PyTorch, NumPy and pytest. The link is for the NCCL beside PyTorch.
test-gpu: $(if $(wildcard $(DIST)/rlshm-*.whl),,wheel)
	@ls -l $(DIST)/rlshm-*.whl
	rm -rf build/installed
	$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --target build/installed $(DIST)/rlshm-*.whl
	ln -s "$$($(GPU_PYTHON) -c 'import torch; print(torch.__path__[0])')/../nvidia" build/installed/nvidia
	PYTHONPATH=$(CURDIR)/build/installed:$(CURDIR)/tools timeout -s INT -k 10 470 $(GPU_PYTHON) -m pytest -q --tb=short $(call by_themselves,tests/hardware) $(ARGS)

deb:
	@tools/install-packages $(PACKAGES)
	cmake -G Ninja --log-level=WARNING -B build/deb -DCMAKE_INSTALL_PREFIX=/usr
	cmake --build build/deb --target package

test-vm: build deb
	@tools/install-packages mmdebstrap qemu-system-x86 e2fsprogs fakeroot
	@test $(CACHE)/guest.tar -nt tests/vm/make-root || tests/vm/make-root $(CACHE)/guest.tar
	GUEST_ROOT=$(CACHE)/guest.tar $(RUN) -m pytest -v $(call by_themselves,tests/vm) $(ARGS)

CAMPAIGN := PYTHONPATH=$(CURDIR)/build/python:$(CURDIR)/tests/support $(VENV)/bin/python
chaos: build
	LD_LIBRARY_PATH=$(CURDIR)/build/faults/lib $(CAMPAIGN) tests/chaos/campaign.py $(ARGS)

soak: build
	$(CAMPAIGN) tests/chaos/soak.py $(ARGS)

# What a target finds is kept in build/fuzz/<target>, and its corpus too. Leaks are looked for at its end.
FUZZERS ?= requests manifest journal tree handle packed
FUZZ_SECONDS ?= 600
fuzz: $(FUZZERS:%=fuzz-%)

build-fuzzers:
	@tools/install-packages $(PACKAGES) clang libclang-rt-dev
	cmake -G Ninja --log-level=WARNING -B build/fuzz -DCMAKE_C_COMPILER=clang -DRLSHM_TESTS=ON -DRLSHM_CUDA=OFF \
		-DRLSHM_SANITIZE=address,undefined,fuzzer-no-link -DCMAKE_BUILD_TYPE=RelWithDebInfo
	cmake --build build/fuzz --target $(FUZZERS:%=fuzz_%)

fuzz-%: build-fuzzers
	mkdir -p build/fuzz/$*/corpus
	cd build/fuzz/$* && ASAN_OPTIONS=allocator_may_return_null=1 ../tests/fuzz/fuzz_$* \
		-max_total_time=$(FUZZ_SECONDS) -timeout=60 -max_len=16384 -detect_leaks=0 -entropic=0 corpus 2>log; s=$$?; tail -n 1 log; exit $$s

# ARGS names rows, suites or patterns; ARGS=--list shows them.
bench: build
	@tools/install-packages fio ibverbs-providers
	@$(call environment,$(PEERS),requirements-peers.txt)
	PEERS_PYTHON=$(PEERS)/bin/python $(RUN) -m bench $(ARGS)

bench-mirror: build
	LD_LIBRARY_PATH=$(CURDIR)/build/doubles $(CAMPAIGN) tests/doubles/host_cost.py

# The manual as a site, in build/site. It needs no build, and a broken link fails it.
docs:
	@tools/install-packages python3-venv ca-certificates
	@$(call environment,$(CACHE)/docs,requirements-docs.txt)
	PATH=$(CACHE)/docs/bin:$$PATH mkdocs build --strict

lint: build
	@tools/install-packages clang-format clang-tidy
	clang-format --dry-run --Werror $(C_FILES)
	$(BUILT) | xargs -P $$(nproc) -n 4 clang-tidy -p build --quiet
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy

format: environment
	@tools/install-packages clang-format
	clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format

clean:
	rm -rf build
