kernelserve_python_test(KServe -o pythonpath=${KERNELSERVE_ROOT}/client/python/tests
  -p no:cacheprovider -ra)
