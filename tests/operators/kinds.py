"""Every way to pass one matrix, and the contract that each must meet. The MPI tests use them too."""

import numpy as np
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import LinearOperator, aslinearoperator


def example(rows, columns):
    return np.random.default_rng(rows + columns).integers(-4, 5, (rows, columns)).astype(float)


def laplacian(size, dim=2, *, neumann=False):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size)).tolil()
    if neumann:
        line[0, 0] = line[-1, -1] = 1.0
    matrix = line
    for _ in range(dim - 1):
        matrix = scipy.sparse.kronsum(matrix, line)
    return scipy.sparse.csr_array(matrix)


def one_dimensional(matrix):
    """Products that broadcast wrongly on an (n, 1) column."""
    return LinearOperator(
        matrix.shape, lambda x: (matrix * x).sum(axis=1), lambda y: (matrix.T * y).sum(axis=1), dtype=float
    )


def reusing_a_buffer(matrix):
    buffer = np.empty(max(matrix.shape))
    rows, columns = matrix.shape
    return LinearOperator(
        matrix.shape,
        lambda x: np.matmul(matrix, x, out=buffer[:rows]),
        lambda y: np.matmul(matrix.T, y, out=buffer[:columns]),
        dtype=float,
    )


def spoiling_its_input(matrix, blocks=False):
    def product(factor):
        def spoil(given):
            image = factor @ given
            given[...] = 7
            return image

        return spoil

    block_products = {"matmat": product(matrix), "rmatmat": product(matrix.T)} if blocks else {}
    return LinearOperator(matrix.shape, product(matrix), product(matrix.T), dtype=float, **block_products)


class Subclass(LinearOperator):
    def __init__(self, matrix):
        super().__init__(float, matrix.shape)
        self.matrix = matrix

    def _matvec(self, x):
        return (self.matrix * x).sum(axis=1)

    def _rmatvec(self, y):
        return (self.matrix.T * y).sum(axis=1)


def shared_buffer_sum(matrix):
    """The second term overwrites the first one's output."""
    part = reusing_a_buffer(matrix)
    return part + part @ aslinearoperator(2 * np.eye(matrix.shape[1])) - 2 * part


def from_pylops(matrix):
    import pylops

    return pylops.MatrixMult(matrix / 2) @ pylops.Diagonal(np.full(matrix.shape[1], 2.0))


SCIPY_KINDS = {
    "array": np.array,
    "nested lists": np.ndarray.tolist,
    "int8": lambda matrix: matrix.astype(np.int8),
    "float32": lambda matrix: matrix.astype(np.float32),
    "csr_array": scipy.sparse.csr_array,
    "coo_matrix": scipy.sparse.coo_matrix,
    "lil_array": scipy.sparse.lil_array,
    "aslinearoperator": aslinearoperator,
    "1-D matvec": one_dimensional,
    "subclass": Subclass,
    "reused buffer": reusing_a_buffer,
    "spoilt input": spoiling_its_input,
    "spoilt block": lambda matrix: spoiling_its_input(matrix, blocks=True),
    "sum": lambda matrix: one_dimensional(matrix - 1) + aslinearoperator(np.ones(matrix.shape)),
    "sum that spoils": lambda matrix: spoiling_its_input(matrix / 2) + spoiling_its_input(matrix / 2),
    "sum on one buffer": shared_buffer_sum,
    "product": lambda matrix: -1 * one_dimensional(-matrix) @ one_dimensional(np.eye(matrix.shape[1])) ** 2,
    ".T": lambda matrix: one_dimensional(matrix.T).T,
    ".H": lambda matrix: reusing_a_buffer(matrix.T).H,
    "subclass.H": lambda matrix: Subclass(matrix.T).H,
    "pylops": from_pylops,
}


def assembled(matrix, comm=None, kind="aij"):
    """A PETSc copy of a matrix that every rank holds whole."""
    from petsc4py import PETSc

    mat = PETSc.Mat().createAIJ(matrix.shape, comm=comm or PETSc.COMM_SELF)
    mat.setUp()
    rows = scipy.sparse.csr_array(matrix)[slice(*mat.getOwnershipRange())]
    mat.setValuesCSR(rows.indptr.astype(PETSc.IntType), rows.indices.astype(PETSc.IntType), rows.data)
    mat.assemble()
    return mat if kind == "aij" else mat.convert(kind)


class ForwardOnly:
    def __init__(self, mat):
        self.mat = mat

    def mult(self, _, x, y):
        self.mat.multAdd(x, y, y)  # counts on finding zeros in y


class Shell(ForwardOnly):
    def multTranspose(self, _, y, x):
        self.mat.multTranspose(y, x)


class BlockShell(Shell):
    """Has PETSc's hooks for block products, and counts their use."""

    blocks = 0

    def productSetFromOptions(self, _, kind, *__):
        return True

    def productSymbolic(self, _, product, kind, __, block, ___):
        product.setType("dense")
        product.setSizes((self.mat.getSizes()[kind == "AtB"], block.getSizes()[1]))
        product.setUp()
        product.assemble()

    def productNumeric(self, _, product, kind, __, block, ___):
        self.blocks += 1
        (self.mat.transposeMatMult if kind == "AtB" else self.mat.matMult)(block).copy(product)


def shell(matrix, comm=None, context=Shell):
    from petsc4py import PETSc

    mat = assembled(matrix, comm)
    return PETSc.Mat().createPython(mat.getSizes(), context(mat), comm=mat.getComm())


def virtual_transpose(matrix, comm=None):
    from petsc4py import PETSc

    return PETSc.Mat().createTranspose(assembled(matrix.T, comm))


PETSC_KINDS = {
    "aij": assembled,
    "dense": lambda matrix, comm=None: assembled(matrix, comm, "dense"),
    "baij": lambda matrix, comm=None: assembled(matrix, comm, "baij"),
    "shell": shell,
    "block shell": lambda matrix, comm=None: shell(matrix, comm, BlockShell),
    "transpose": virtual_transpose,
}


def check_contract(operator, matrix, tolerance=1e-12):
    """Both products match the dense ones, in new float64 arrays, and leave their input alone. Collective."""
    assert operator.shape == matrix.shape
    directions = [
        (operator.apply, matrix, operator.domain, operator.codomain),
        (operator.apply_transpose, matrix.T, operator.codomain, operator.domain),
    ]
    for product, dense, source, target in directions:
        earlier = []
        for columns, order in [(5, "C"), (5, "F"), (1, "C"), (0, "C")]:
            whole = np.cos(len(earlier) + np.arange(source.size * columns) ** 2.0).reshape(source.size, columns)
            block = np.array(source.local_part(whole), order=order)
            image = product(block)
            assert_array_equal(block, source.local_part(whole))
            assert (image.shape, image.dtype) == ((target.local_size, columns), float)
            assert not np.shares_memory(image, block)
            earlier.append((image, dense @ whole))
        for image, expected in earlier:
            assert_allclose(image, target.local_part(expected), rtol=0, atol=tolerance * abs(expected).max(initial=0))
