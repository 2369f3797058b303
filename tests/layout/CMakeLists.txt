kernelserve_python_test(Layout -p no:cacheprovider -ra)
