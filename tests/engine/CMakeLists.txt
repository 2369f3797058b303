# An engine on a fake device with fake operators, which the RPC tests use too.
add_library(kernelserve_test_rig STATIC support/fake_device.cc support/fake_ops.cc support/rig.cc)
target_compile_options(kernelserve_test_rig PRIVATE -O0)
target_link_libraries(kernelserve_test_rig PUBLIC kernelserve_engine GTest::gtest)

kernelserve_test(engine_test kernelserve_test_rig)
