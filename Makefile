NVCC ?= nvcc
ARCHS := 70 75 80 90 100 120
kernels:
	$(NVCC) -O3 -fatbin --no-compress -Wno-deprecated-gpu-targets $(foreach a,$(ARCHS),-gencode arch=compute_$(a),code=sm_$(a)) \
		-gencode arch=compute_75,code=compute_75 -o internal/cuda/kernel/gather.fatbin internal/cuda/kernel/gather.cu
