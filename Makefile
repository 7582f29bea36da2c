# Whatever the tests need beyond Go, gcc, g++, pip, iproute2 and util-linux is fetched into .cache.
CACHE := $(CURDIR)/.cache
GOLANGCI := $(CACHE)/golangci-lint-2.15.0/golangci-lint
UCX := $(CACHE)/ucx-1.22/libucx
CUDA_HEADERS := $(CACHE)/cuda-12.8/nvidia/cuda_runtime/include
NVML_HEADERS := $(CACHE)/nvml-12.8/nvidia/nvml_dev/include
UCX_VERBS := $(CACHE)/ucx-1.22-verbs
UCX_OLDEST := $(CACHE)/ucx-1.13/usr
VENV := $(CACHE)/venv
CLIENTS := $(CACHE)/clients
PIP := python3 -m pip --quiet --disable-pip-version-check
PIP_FETCH := $(PIP) install --no-deps --upgrade --target
UV = $(VENV)/bin/uv pip install --quiet --system-certs --python $(@D)/bin/python
# Installs the wheels that were built here in $(1).
INSTALL = $(PIP) --python $(1)/bin/python install --no-deps --force-reinstall dist/*.whl

ETCD := $(CACHE)/etcd-3.7.4/etcd
TEST_ENV := FERRY_TEST_ETCD=$(ETCD) LD_LIBRARY_PATH=$(UCX)/lib FERRY_TEST_UCX_HEADERS=$(UCX)/include FERRY_TEST_CUDA_HEADERS=$(CUDA_HEADERS) \
	FERRY_TEST_NVML_HEADERS=$(NVML_HEADERS)

.PHONY: build test test-go test-python test-clients lint test-rdma test-ucx-oldest soak fuzz kernels

build: bin/transfer
	go build -o bin/ ./cmd/ferry ./examples/...

bin/transfer: FORCE
	go build -buildmode=c-shared -o bin/libferry.so ./cmd/libferry && rm bin/libferry.h
	$(CC) -Wall -Werror -Icmd/libferry -o $@ examples/c/transfer.c -Lbin -lferry -Wl,-rpath,'$$ORIGIN'

FORCE:

dist: FORCE
	rm -rf dist && $(PIP) wheel --no-deps --wheel-dir dist ./python ./python/nixl-names

test: test-go test-python

# Everything at full size, and then again, smaller, under the race detector.
test-go: $(ETCD) $(UCX) $(CUDA_HEADERS) $(NVML_HEADERS)
	$(TEST_ENV) go test -timeout 30m ./...
	$(TEST_ENV) go test -timeout 30m -race -short ./...
	CGO_ENABLED=0 go test -short -run 'TestConformance/(shm|tcp),DRAM-DRAM$$' ./tests

test-python: $(ETCD) bin/transfer dist $(VENV)/ready
	bin/transfer | grep -qz 'CCCC....AAAA by {"backend":"shm".*req-17 from decode'
	$(call INSTALL,$(VENV))
	FERRY_TEST_ETCD=$(ETCD) $(VENV)/bin/pytest -q python/tests --ignore python/tests/clients

# The clients' own code on ferry, and the behavioural tests on NIXL itself. It downloads some gigabytes.
# Ray and vLLM look for a real interface, so they get a network namespace that has none.
test-clients: dist $(CLIENTS)/ready
	$(call INSTALL,$(CLIENTS))
	unshare -rn sh -c 'ip link set lo up && $(CLIENTS)/bin/pytest -q --disable-warnings python/tests/clients && \
		PYTHONPATH=$(CLIENTS)/nixl $(CLIENTS)/bin/pytest -q python/tests/test_behaviour.py'

lint: $(GOLANGCI) $(VENV)/ready
	$(GOLANGCI) run
	$(VENV)/bin/ruff check --config python/pyproject.toml python bench
	$(VENV)/bin/ruff format --config python/pyproject.toml --check python bench
	MYPYPATH=python $(VENV)/bin/mypy --config-file python/pyproject.toml python/ferry python/nixl-names/nixl python/hatch_build.py bench
	CGO_ENABLED=0 go vet ./...

# Real verbs, over Soft-RoCE in a guest. It needs Debian 12, micromamba and qemu-system-x86.
test-rdma: $(UCX_VERBS)
	go test -c -o $(CACHE)/tests.test ./tests
	scripts/rdma-guest.sh env LD_LIBRARY_PATH=$(UCX_VERBS)/lib UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1 \
		FERRY_TEST_UCX_TRANSPORT=rc_verbs/rxe0:1 FERRY_TIMEOUT=60s CI=true \
		$(CACHE)/tests.test -test.short -test.v -test.timeout 25m -test.run 'TestVerbs|TestConformance/ucx,(DRAM-DRAM|VRAM-VRAM)$$|Test(TargetIs|WriterIs)/ucx'

# The oldest UCX that ferry supports, which is Debian 12's. Over its own TCP it
# aborts when a peer dies in mid-transfer, so the tests that kill one are left out.
test-ucx-oldest: $(UCX_OLDEST)
	LD_LIBRARY_PATH=$(UCX_OLDEST)/lib/x86_64-linux-gnu FERRY_TEST_UCX_HEADERS=$(UCX_OLDEST)/include \
		go test -count=1 -short -run 'TestUCX|TestDeclarations|TestPutAndGet|TestConformance/ucx,DRAM-DRAM$$' ./internal/ucp ./tests

soak: $(UCX)
	go test -v -count=1 -timeout 3h ./tests/sim -seeds 100000
	$(TEST_ENV) go test -v -count=1 -timeout 3h -run TestModel ./tests -transfers 1000000 -kills 1000

FUZZTIME ?= 30s
fuzz:
	@for package in $$(go list ./...); do for target in $$(go test -list '^Fuzz' $$package | grep '^Fuzz'); do \
		go test -run '^$$' -fuzz "^$$target$$" -fuzztime $(FUZZTIME) $$package || exit; done; done

# Use a CUDA 12 toolkit, 12.8 or later: a driver cannot load code from a newer major version.
NVCC ?= nvcc
ARCHS := 70 75 80 90 100 120
kernels:
	for kernel in gather combine; do \
		$(NVCC) -O3 -fatbin --no-compress -Wno-deprecated-gpu-targets $(foreach a,$(ARCHS),-gencode arch=compute_$(a),code=sm_$(a)) \
		-gencode arch=compute_75,code=compute_75 -o internal/cuda/kernel/$$kernel.fatbin internal/cuda/kernel/$$kernel.cu || exit; done

$(GOLANGCI):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

$(VENV)/ready: python/tests/requirements.txt
	python3 -m venv $(@D) && $(PIP) --python $(@D)/bin/python install -r $< && touch $@

# SGLang pins another PyTorch than vLLM, and needs none of that here.
$(CLIENTS)/ready: python/tests/clients/requirements.txt $(VENV)/ready
	python3 -m venv $(@D)
	$(UV) -r $<
	$(UV) --no-deps sglang==1.0.1
	$(UV) --no-deps --target $(@D)/nixl nixl==1.5.2 nixl-cu13==1.5.2
	touch $@

$(ETCD):
	mkdir -p $(@D) && cd $(@D) && echo 'module etcd' >go.mod && go get go.etcd.io/etcd/server/v3@v3.7.4 && go build -o etcd go.etcd.io/etcd/server/v3

$(UCX):
	$(PIP_FETCH) $(@D) libucx-cu12==1.22.0

$(CUDA_HEADERS):
	$(PIP_FETCH) $(CACHE)/cuda-12.8 nvidia-cuda-runtime-cu12==12.8.90

$(NVML_HEADERS):
	$(PIP_FETCH) $(CACHE)/nvml-12.8 nvidia-nvml-dev-cu12==12.8.90

$(UCX_VERBS):
	micromamba create --yes --quiet --always-copy --prefix $@ --channel conda-forge ucx=1.22

$(UCX_OLDEST):
	mkdir -p $(@D) && cd $(@D) && apt-get download -qq libucx0 libucx-dev libnuma1 && for deb in *.deb; do dpkg -x $$deb .; done
