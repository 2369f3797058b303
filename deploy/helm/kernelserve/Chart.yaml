apiVersion: v2
name: kernelserve
description: A gRPC server for GPU kernels, with one card for each replica
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
