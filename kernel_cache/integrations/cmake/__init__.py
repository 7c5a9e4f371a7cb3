"""The CMake module. It is a package so that scikit-build-core can find its folder."""
