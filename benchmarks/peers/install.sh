#!/bin/sh
# Make the peers' environments under FOLDER, and print the variables that benchmarks.peers reads.
# Needs micromamba, or CONDA set to conda or mamba.
set -eu
mkdir -p "${1:?usage: install.sh FOLDER}"
folder=$(cd "$1" && pwd)
create="${CONDA:-micromamba} create --yes --quiet --override-channels --channel conda-forge"

$create --prefix "$folder/hippylib" fenics mpich scipy matplotlib-base pip "libblas=*=*openblas" >&2
"$folder/hippylib/bin/python" -m pip install hippylib==3.2.0 >&2

$create --prefix "$folder/peers" python=3.12 pip >&2
"$folder/peers/bin/python" -m pip install pygeoinf==1.8.9 pylops==2.9.0 scikit-primate==0.5.6 traceax==1.0.2 >&2

echo "export HIPPYLIB_PYTHON='$folder/hippylib/bin/python' PEERS_PYTHON='$folder/peers/bin/python'"
