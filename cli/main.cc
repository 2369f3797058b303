#include "cli/program.h"

int main(int argc, char** argv) { return kernelserve::cli::Main(argc, argv); }
