name: vllm
tensor_parallel: 1 # ranks that the model will be split over
device: gpu # or cpu, whose kernel takes 4 bits only
capability: null # of the GPU, such as 8.9; with `version`, it opens further schemes
version: null # of vLLM, such as "0.35"
