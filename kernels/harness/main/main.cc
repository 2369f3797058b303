// `kernelserve selftest` as a program of its own, for machines without gRPC.
#include "kernels/harness/selftest.h"

int main(int argc, char** argv) { return kernelserve::SelftestMain(argc, argv); }
