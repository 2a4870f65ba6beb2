apiVersion: v2
name: convserve
description: Serve a convolutional network from fused CUDA kernels
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
