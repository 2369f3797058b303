kernelserve_python_test(Scripts -o pythonpath=${KERNELSERVE_ROOT}/scripts -p no:cacheprovider -ra)
