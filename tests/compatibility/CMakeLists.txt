kernelserve_python_test(Compatibility -p no:cacheprovider -ra)
