kernelserve_python_test(Security -o pythonpath=${KERNELSERVE_ROOT}/client/python/tests
  -p no:cacheprovider -ra)
