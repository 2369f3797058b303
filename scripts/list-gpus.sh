#!/usr/bin/env bash
# Prints a line for each NVIDIA GPU, and nothing where there is none.
nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' || compgen -G '/dev/nvidia[0-9]*' || true
