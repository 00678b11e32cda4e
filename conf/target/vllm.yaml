name: vllm
tensor_parallel: 1 # ranks that the model will be split over
device: gpu # or cpu, whose kernel takes 4 bits only
