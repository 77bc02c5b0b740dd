"""Kinds of function and of captured value, each as a small program that a user might write.

A program defines `fn`, and may define `kwargs` and `setup` for `map_blocks`. It has `np` and `af` already. Each `$`
stands for the value A or B. The function gets blocks of four columns, and must treat each row of a block alone.
"""

from dataclasses import dataclass
from textwrap import dedent

IMPORTS = "import numpy as np\nimport arrayflow as af\n"


@dataclass(frozen=True)
class Kind:
    program: str
    values: tuple[str, str] = ("2", "3")
    helper: str = ""  # This is the text of the user's module that the program calls HELPER.
    data: str = ""  # This writes the data files, and runs only when their content is to change.
    opaque: str = ""  # This is the captured variable that cannot be seen into, and that the warning must name.

    def files(self, name, changed):
        """The text of each file in the row's folder, with the value A, or B if it is `changed`."""
        helper = f"helper_{name}"
        texts = {"program.py": self.program, f"{helper}.py": self.helper, "write_data.py": self.data}
        return {
            file: IMPORTS + dedent(text).replace("$", self.values[changed]).replace("HELPER", helper) + "\n"
            for file, text in texts.items()
        }


def table(*parts):
    """Join dicts of rows, in which a program alone stands for a row with nothing else."""
    kinds = {name: Kind(row) if isinstance(row, str) else row for part in parts for name, row in part.items()}
    assert len(kinds) == sum(map(len, parts)), "two rows have the same name"
    return kinds


FUNCTIONS = {
    "constant": "fn = lambda x: x + $",
    "operator": Kind("fn = lambda x: x $ 2", values=("+", "*")),
    "library_function_called": Kind("fn = lambda x: np.$(x)", values=("sin", "cos")),
    "library_ufunc": Kind("fn = np.$", values=("sin", "cos")),
    "default": "fn = lambda x, gain=$: x * gain",
    "keyword_default": "fn = lambda x, *, gain=$: x * gain",
    "keyword_in_kwargs": "fn, kwargs = lambda x, gain: x * gain, {'gain': $}",
    "closure": "fn = (lambda gain: lambda x: x * gain)($)",
    "global": "GAIN = $; fn = lambda x: x * GAIN",
    "global_in_comprehension": "GAIN = $; fn = lambda x: np.array([row * GAIN for row in x])",
    "global_by_globals": "GAIN = $; fn = lambda x: x * globals()['GAIN']",
    "global_by_eval": "GAIN = $; fn = lambda x: eval('x * GAIN')",
    "global_by_eval_of_a_global": "GAIN, FORMULA = $, 'x * GAIN'; fn = lambda x: eval(FORMULA)",
    "long_list": "TABLE = [*range(5000), $]; fn = lambda x: x * TABLE[-1]",
    "long_dict_of_numpy": "TABLE = dict(zip(np.arange(5000), np.arange(5000) * $)); fn = lambda x: x * TABLE[1]",
    "negative_zero": Kind("ZERO = $; fn = lambda x: x + np.copysign(1, ZERO)", values=("0.0", "-0.0")),
    "function_attribute": "fn = lambda x: x * fn.gain; fn.gain = $",
    "nested_helper": """
        def fn(x):
            def scale(v): return v * $
            return scale(x)
    """,
    "recursive_helpers": """
        def even(n): return odd(n - 1) if n else 1
        def odd(n): return even(n - 1) if n else $
        fn = lambda x: x * even(3)
    """,
    "functions_in_a_list": """
        STEPS = [np.sqrt, lambda v: v * $]
        fn = lambda x: STEPS[1](STEPS[0](x))
    """,
    "setup_constant": "setup = lambda: $; fn = lambda x, state: x * state",
    "setup_global": "GAIN = $; setup = lambda: {'gain': GAIN}; fn = lambda x, state: x * state['gain']",
}

MODULES = {
    "module_function": Kind("import HELPER; fn = lambda x: HELPER.scale(x)", helper="def scale(x): return x * $"),
    "module_constant": Kind("import HELPER; fn = lambda x: x * HELPER.GAIN", helper="GAIN = $"),
    "module_from_import": Kind("from HELPER import fn", helper="GAIN = $; fn = lambda x: x * GAIN"),
    "module_as_argument": Kind(
        "import HELPER; scale = lambda x, config: x * config.GAIN; fn = lambda x: scale(x, HELPER)", helper="GAIN = $"
    ),
    "module_as_default": Kind("import HELPER; fn = lambda x, config=HELPER: x * config.GAIN", helper="GAIN = $"),
    "module_in_kwargs": Kind(
        "import HELPER; fn, kwargs = lambda x, config: x * config.GAIN, {'config': HELPER}", helper="GAIN = $"
    ),
    "module_by_getattr": Kind(
        "import HELPER as config; name = 'GAIN'; fn = lambda x: x * getattr(config, name)", helper="GAIN = $"
    ),
    "module_made_by_hand": """
        import types
        config = types.ModuleType("config"); config.GAIN = $
        fn = lambda x: x * config.GAIN
    """,
    "module_imported_inside": Kind("def fn(x): import HELPER; return x * HELPER.GAIN", helper="GAIN = $"),
    "module_name_imported_inside": Kind(
        "def fn(x): from HELPER import scale; return scale(x)", helper="def scale(x): return x * $"
    ),
    "library_imported_inside": "def fn(x): import scipy.special; return scipy.special.expit(x) * $",
}

WRAPPERS = {
    "partial": "import functools; fn = functools.partial(lambda x, gain: x * gain, gain=$)",
    "partial_of_a_ufunc": "import functools; fn = functools.partial(np.multiply, $)",
    "partial_with_update_wrapper": """
        import functools
        def scale(x, gain): return x * gain
        fn = functools.update_wrapper(functools.partial(scale, gain=$), scale)
    """,
    "wraps_decorator": """
        import functools
        def times(gain): return lambda inner: functools.wraps(inner)(lambda x: inner(x) * gain)
        @times($)
        def fn(x): return x + 1
    """,
    "wraps_a_library_function": """
        import functools
        @functools.wraps(np.mean)
        def fn(x): return x * $
    """,
    "class_decorator_with_state": """
        import functools
        class Times:
            def __init__(self, inner, gain): functools.update_wrapper(self, inner); self.gain = gain
            def __call__(self, x): return self.__wrapped__(x) * self.gain
        fn = Times(lambda x: x + 1, $)
    """,
    "lru_cache": "import functools; gain = functools.lru_cache(lambda: $); fn = lambda x: x * gain()",
    "singledispatch": """
        import functools
        scale = functools.singledispatch(lambda x: x)
        scale.register(np.ndarray, lambda x: x * $)
        fn = lambda x: scale(x)
    """,
    "context_manager": """
        import contextlib
        @contextlib.contextmanager
        def gain(): yield $
        def fn(x):
            with gain() as value: return x * value
    """,
    "vectorize": "fn = np.vectorize(lambda v: v * $)",
    "vectorize_otypes": Kind(
        "each = np.vectorize(lambda v: v * 1.5, otypes=[$]); fn = lambda x: each(x).astype(float)",
        values=("float", "int"),
    ),
    "frompyfunc": "each = np.frompyfunc(lambda v: v * $, 1, 1); fn = lambda x: each(x).astype(float)",
    "numba_njit": "import numba; GAIN = $; gain = numba.njit(lambda: GAIN); fn = lambda x: x * gain()",
    "numba_vectorize": "import numba; each = numba.vectorize(['f8(f8)'])(lambda v: v * $); fn = lambda x: each(x)",
}

CLASSES = {
    "callable_instance": """
        class Scale:
            def __call__(self, x): return x * $
        fn = Scale()
    """,
    "bound_method": """
        class Model:
            def __init__(self, gain): self.gain = gain
            def apply(self, x): return x * self.gain
        fn = Model($).apply
    """,
    "class_method": """
        class Model:
            gain = $
            @classmethod
            def apply(cls, x): return x * cls.gain
        fn = Model.apply
    """,
    "static_method": """
        class Model:
            @staticmethod
            def apply(x): return x * $
        fn = lambda x: Model.apply(x)
    """,
    "property": """
        class Model:
            @property
            def gain(self): return $
        model = Model(); fn = lambda x: x * model.gain
    """,
    "cached_property": """
        import functools
        class Model:
            @functools.cached_property
            def gain(self): return $
        model = Model(); fn = lambda x: x * model.gain
    """,
    "slots": """
        class Model: __slots__ = ("gain",)
        model = Model(); model.gain = $
        fn = lambda x: x * model.gain
    """,
    "inheritance": """
        class Base:
            def __call__(self, x): return x * $
        class Model(Base):
            def __call__(self, x): return super().__call__(x) + 1
        fn = Model()
    """,
    "property_setter": """
        class Model:
            gain = property(lambda self: self._gain, lambda self, value: setattr(self, "_gain", value * $))
        def fn(x):
            model = Model(); model.gain = 1
            return x * model.gain
    """,
    "metaclass": """
        class Meta(type): gain = $
        class Model(metaclass=Meta): pass
        fn = lambda x: x * Model.gain
    """,
    "cycle_of_objects": """
        class Node: pass
        one, other = Node(), Node(); one.next, other.next, other.gain = other, one, $
        fn = lambda x: x * one.next.gain
    """,
    "dataclass": """
        import dataclasses
        @dataclasses.dataclass(frozen=True)
        class Config: gain: float
        config = Config($); fn = lambda x: x * config.gain
    """,
    "dataclass_default_factory": """
        import dataclasses
        @dataclasses.dataclass
        class Config: gains: list = dataclasses.field(default_factory=lambda: [$])
        fn = lambda x: x * Config().gains[0]
    """,
    "namedtuple": """
        import collections
        config = collections.namedtuple("Config", "gain offset")($, 1)
        fn = lambda x: x * config.gain
    """,
    "namedtuple_field_order": Kind(
        "import collections; config = collections.namedtuple('Config', '$')(2, 3); fn = lambda x: x * config.gain",
        values=("gain offset", "offset gain"),
    ),
    "enum_value": """
        import enum
        class Gain(enum.Enum): HIGH = $
        fn = lambda x: x * Gain.HIGH.value
    """,
    "enum_member": "import enum; gain = enum.IntEnum('Gain', 'LOW MIDDLE HIGH')($); fn = lambda x: x * gain.value",
    "pydantic_instance": """
        import pydantic
        class Config(pydantic.BaseModel): gain: float; offset: float; name: str
        config = Config(gain=$, offset=1, name="scan"); fn = lambda x: x * config.gain
    """,
    "pydantic_default": """
        import pydantic
        class Config(pydantic.BaseModel): gain: float = $
        fn = lambda x: x * Config().gain
    """,
    "simple_namespace": "import types; config = types.SimpleNamespace(gain=$); fn = lambda x: x * config.gain",
    "argparse_namespace": "import argparse; options = argparse.Namespace(gain=$); fn = lambda x: x * options.gain",
    "getstate_drops_the_attribute": """
        class Model:
            def __getstate__(self): return {"name": "model"}
        model = Model(); model.gain = $
        fn = lambda x: x * model.gain
    """,
    "int_subclass": """
        class Level(int): pass
        level = Level(1); level.gain = $
        fn = lambda x: x * level.gain
    """,
    "str_subclass": """
        class Unit(str): pass
        unit = Unit("nm"); unit.gain = $
        fn = lambda x: x * unit.gain
    """,
}

# The sets hold many strings, so that another hash seed is all but sure to give another order.
CONTAINERS = {
    "nested_containers": "CONFIG = {'steps': [('gain', $)]}; fn = lambda x: x * CONFIG['steps'][0][1]",
    "set_of_strings": "NAMES = {*'abcdefghij', '$'}; fn = lambda x: x + 1 + ('2' in NAMES)",
    "set_in_the_code": "fn = lambda x: x + 1 + ('2' in {'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', '$'})",
    "set_of_objects": """
        class Step:
            def __init__(self, gain): self.gain = gain
        STEPS = {Step(gain) for gain in (10, 20, 30, 40, 50, 60, $)}
        fn = lambda x: x * sum(step.gain for step in STEPS)
    """,
    "frozenset": "NAMES = frozenset('abcdefghij$'); fn = lambda x: x + 1 + ('2' in NAMES)",
    "dict_from_set_by_comprehension": "GAINS = {name: $ for name in set('abcdefghij')}; fn = lambda x: x * GAINS['a']",
    "dict_from_set_by_fromkeys": "GAINS = dict.fromkeys(set('abcdefghij'), $); fn = lambda x: x * GAINS['a']",
    "dict_order": Kind(
        """
        STEPS = {$}
        def fn(x):
            for name, amount in STEPS.items(): x = getattr(np, name)(x, amount)
            return x
        """,
        values=("'add': 1, 'multiply': 2", "'multiply': 2, 'add': 1"),
    ),
    "ordered_dict": Kind(
        """
        import collections
        GAINS = collections.OrderedDict(a=2, b=3); GAINS.move_to_end("$")
        fn = lambda x: x * next(iter(GAINS.values()))
        """,
        values=("a", "b"),
    ),
    "defaultdict": "import collections; GAINS = collections.defaultdict(lambda: $); fn = lambda x: x * GAINS['a']",
    "deque": "import collections; GAINS = collections.deque([1, $]); fn = lambda x: x * GAINS[-1]",
    "counter": "import collections; COUNTS = collections.Counter('a' * $ + 'b'); fn = lambda x: x * COUNTS['a']",
    "dict_keys": "GAINS = {$: 'a'}.keys(); fn = lambda x: x * sum(GAINS)",
    "dict_values": "GAINS = {'a': $}.values(); fn = lambda x: x * sum(GAINS)",
    "dict_items": "GAINS = {'a': $}.items(); fn = lambda x: x * dict(GAINS)['a']",
    "mapping_proxy": "import types; GAINS = types.MappingProxyType({'a': $}); fn = lambda x: x * GAINS['a']",
}

STANDARD_LIBRARY = {
    "bytes": "DATA = bytes([1, $]); fn = lambda x: x * DATA[1]",
    "bytearray": "DATA = bytearray([1, $]); fn = lambda x: x * DATA[1]",
    "memoryview": "DATA = memoryview(bytes([1, $])); fn = lambda x: x * DATA[1]",
    "array_array": "import array; DATA = array.array('d', [1, $]); fn = lambda x: x * DATA[1]",
    "bytes_io": "import io; DATA = io.BytesIO(bytes([1, $])); fn = lambda x: x * DATA.getvalue()[1]",
    "string_io": "import io; TEXT = io.StringIO('$'); fn = lambda x: x * int(TEXT.getvalue())",
    "range": "STEPS = range($); fn = lambda x: x * len(STEPS)",
    "fraction": "import fractions; GAIN = fractions.Fraction(1, $); fn = lambda x: x * float(GAIN)",
    "decimal": "import decimal; GAIN = decimal.Decimal('$.5'); fn = lambda x: x * float(GAIN)",
    "datetime": """
        import datetime
        WHEN = datetime.datetime(2020, 1, $, tzinfo=datetime.UTC)
        fn = lambda x: x * WHEN.day
    """,
    "path": "import pathlib; PATH = pathlib.Path('scans/$.tif'); fn = lambda x: x * int(PATH.stem)",
    "regex": "import re; PATTERN = re.compile('a{$}'); fn = lambda x: x * PATTERN.match('aaaa').end()",
    "regex_method": "import re; match = re.compile('a{$}').match; fn = lambda x: x * match('aaaa').end()",
    "builtin_method": "lookup = {'gain': $}.get; fn = lambda x: x * lookup('gain')",
    "struct": "import struct; HEADER = struct.Struct('$B'); fn = lambda x: x * HEADER.size",
    "itemgetter": "import operator; pick = operator.itemgetter($); fn = lambda x: x * pick([4, 5, 6, 7])",
    "methodcaller": "import operator; cap = operator.methodcaller('clip', 0, $); fn = lambda x: cap(x)",
    "weakref": """
        import weakref
        class Model: pass
        model = Model(); model.gain = $; reference = weakref.ref(model)
        fn = lambda x: x * reference().gain
    """,
    "holds_a_lock": """
        import threading
        LOCK, AGAIN, GAIN = threading.Lock(), threading.RLock(), $
        def fn(x):
            with LOCK, AGAIN: return x * GAIN
    """,
    "holds_a_logger": """
        import logging
        LOG, GAIN = logging.getLogger("lab"), $
        def fn(x): LOG.debug("one more block"); return x * GAIN
    """,
    "holds_an_event": """
        import threading
        STARTED, GAIN = threading.Event(), $
        def fn(x): STARTED.set(); return x * GAIN
    """,
    "global_named_as_an_attribute": "log = open(__file__); fn = lambda x: np.log(x) * $",
}

NUMPY = {
    "ndarray_one_element": "TABLE = np.zeros(100_000); TABLE[54_321] = $; fn = lambda x: x * TABLE.sum()",
    "ndarray_shape": "TABLE = np.zeros(6).reshape($, -1); fn = lambda x: x * len(TABLE)",
    "ndarray_byte_order": Kind("TABLE = np.frombuffer(b'ab', '$u2'); fn = lambda x: x * TABLE[0]", values=("<", ">")),
    "ndarray_non_contiguous": "TABLE = np.arange(12.0)[::$][:4]; fn = lambda x: x * TABLE",
    "ndarray_fortran": Kind(
        "TABLE = np.arange(16.0).reshape(4, 4, order='$'); fn = lambda x: x * TABLE[0]", values=("F", "C")
    ),
    # The padding gets random bytes, as memory that nobody has set may hold.
    "ndarray_structured_with_padding": """
        import os
        TABLE = np.frombuffer(bytearray(os.urandom(32)), np.dtype([("flag", "u1"), ("gain", "f8")], align=True))
        TABLE["flag"], TABLE["gain"] = 1, $
        fn = lambda x: x * TABLE["gain"][0]
    """,
    "ndarray_object": "TABLE = np.array([{'gain': $}, None]); fn = lambda x: x * TABLE[0]['gain']",
    "ndarray_datetime64": "DAYS = np.array(['1970-01-1$'], 'datetime64[D]'); fn = lambda x: x * DAYS.astype(int)",
    # A string this long is stored outside the array's own buffer.
    "ndarray_string_dtype": """
        NAMES = np.array(["a" * 40 + "$"], np.dtypes.StringDType())
        fn = lambda x: x * int(NAMES[0][-1])
    """,
    # On x86, the last six of a long double's sixteen bytes are padding.
    "ndarray_longdouble": """
        import os
        TABLE = np.full(4, $, np.longdouble)
        if np.finfo(np.longdouble).nmant == 63: TABLE.view("u1")[10:16] = list(os.urandom(6))
        fn = lambda x: x * TABLE.astype(float)
    """,
    "ndarray_masked": "TABLE = np.ma.masked_equal([1, 2, 3, 4], $); fn = lambda x: x * TABLE.sum()",
    "ndarray_memmap": Kind(
        "TABLE = np.load('table.npy', mmap_mode='r'); fn = lambda x: x * np.asarray(TABLE)",
        data="np.save('table.npy', np.full(4, $))",
    ),
    "ndarray_subclass": """
        class Scaled(np.ndarray): pass
        TABLE = np.ones(4).view(Scaled); TABLE.gain = $
        fn = lambda x: x * TABLE.gain
    """,
    "numpy_scalar": "GAIN = np.float32($); fn = lambda x: x * GAIN",
    "numpy_scalar_with_short_printing": """
        np.set_printoptions(legacy="1.13")
        GAIN = np.float64(1 + $e-14)
        fn = lambda x: x * (GAIN - 1) * 1e14
    """,
    "numpy_dtype": Kind("TYPE = np.dtype('$'); fn = lambda x: x * TYPE.itemsize", values=("int16", "int32")),
    "seeded_generator": "import copy; RNG = np.random.default_rng($); fn = lambda x: x + copy.deepcopy(RNG).random()",
    "advanced_generator": """
        import copy
        RNG = np.random.default_rng(0); RNG.random($)
        fn = lambda x: x + copy.deepcopy(RNG).random()
    """,
    "poly1d": "curve = np.poly1d([$, 1]); fn = lambda x: curve(x)",
    "polynomial": "curve = np.polynomial.Polynomial([1, $]); fn = lambda x: curve(x)",
}

LIBRARIES = {
    "scipy_frozen_distribution": "import scipy.stats; prior = scipy.stats.norm(0, $); fn = lambda x: prior.cdf(x)",
    "scipy_frozen_method": "import scipy.stats; fn = scipy.stats.gamma($).cdf",
    "scipy_distribution": Kind(
        "from scipy.stats import $ as prior; fn = lambda x: prior.cdf(x)", values=("norm", "logistic")
    ),
    "scipy_interp1d": """
        from scipy.interpolate import interp1d
        curve = interp1d([0, 5], [0, $]); fn = lambda x: curve(x)
    """,
    "scipy_cubic_spline": """
        from scipy.interpolate import CubicSpline
        curve = CubicSpline([0, 1, 5], [0, $, 1]); fn = lambda x: curve(x)
    """,
    "scipy_grid_interpolator": """
        from scipy.interpolate import RegularGridInterpolator
        curve = RegularGridInterpolator([[0, 5]], [0.0, $]); fn = lambda x: curve(x[..., None])
    """,
    "scipy_sparse": "import scipy.sparse; MIX = scipy.sparse.csr_matrix(np.eye(4) * $); fn = lambda x: x @ MIX",
    "scipy_kdtree": """
        from scipy.spatial import cKDTree
        tree = cKDTree(np.arange(40.0)[:, None] * $); fn = lambda x: tree.query(x[..., None])[0]
    """,
    "scipy_rotation": """
        from scipy.spatial.transform import Rotation
        turn = Rotation.from_euler("z", $); fn = lambda x: x + turn.apply([1, 0, 0])[0]
    """,
    "sklearn_linear_regression": """
        from sklearn.linear_model import LinearRegression
        model = LinearRegression().fit(np.eye(4), np.eye(4) * $); fn = lambda x: model.predict(x)
    """,
    "sklearn_tree": """
        from sklearn.tree import DecisionTreeRegressor
        X = np.random.default_rng(0).random((30, 4)) * 4
        fn = DecisionTreeRegressor(random_state=0).fit(X, X * $).predict
    """,
    "sklearn_forest": """
        from sklearn.ensemble import RandomForestRegressor
        X = np.random.default_rng(0).random((30, 4)) * 4
        model = RandomForestRegressor(3, random_state=$).fit(X, X); fn = lambda x: model.predict(x)
    """,
    "sklearn_pipeline": """
        from sklearn import linear_model, pipeline, preprocessing
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge($)).fit(np.eye(4), np.eye(4))
        fn = lambda x: model.predict(x)
    """,
    "sklearn_kmeans": """
        from sklearn.cluster import KMeans
        model = KMeans(4, n_init=1, random_state=0).fit(np.random.default_rng(0).random((30, 4)) * $)
        fn = lambda x: model.transform(x)
    """,
    "pandas_frame": """
        import pandas as pd
        FRAME = pd.DataFrame({"name": ["a", "b"], "gain": [1.0, $]}).set_index("name")
        fn = lambda x: x * FRAME.loc["b", "gain"]
    """,
    "pandas_series_index": """
        import pandas as pd
        SERIES = pd.Series([5.0, 7.0], index=[$, 5 - $]); fn = lambda x: x * SERIES.loc[2]
    """,
    "pyarrow_table": "import pyarrow; TABLE = pyarrow.table({'gain': [$]}); fn = lambda x: x * TABLE[0][0].as_py()",
    "xarray_in_memory": """
        import xarray as xr
        GAINS = xr.DataArray([1.0, $], coords={"band": ["red", "green"]})
        fn = lambda x: x * GAINS.sel(band="green").item()
    """,
    "dask_in_memory": """
        import dask.array as da
        GAINS = da.from_array(np.full(4, $), chunks=2) + 1
        fn = lambda x: x * GAINS.compute(scheduler="synchronous")
    """,
    "pil_image": "from PIL import Image; FLAT = Image.new('L', (4, 1), $); fn = lambda x: x * np.asarray(FLAT)",
}

# The array is made once and then edited, so that only its chunks or only its attributes differ.
EDIT_ARRAY = """
    import os
    if not os.path.exists("gains.zarr"): af.create("gains.zarr", (4,), dtype="float64", chunks=2, dims=("band",))[:] = 1
    af.open("gains.zarr", mode="r+")"""
EDIT_DATA, EDIT_ATTRS = EDIT_ARRAY + "[3] = $", EDIT_ARRAY + ".attrs['gain'] = $"

TRACKED = {
    "array_read_directly": Kind("gains = af.open('gains.zarr'); fn = lambda x: x * gains.read()", data=EDIT_DATA),
    "array_view": Kind("gains = af.open('gains.zarr')[3:]; fn = lambda x: x * np.asarray(gains)", data=EDIT_DATA),
    "array_read_in_setup": Kind(
        "gains = af.open('gains.zarr'); setup = lambda: gains.read(); fn = lambda x, state: x * state", data=EDIT_DATA
    ),
    "array_read_in_a_thread": Kind(
        """
        from concurrent.futures import ThreadPoolExecutor
        gains = af.open("gains.zarr")
        def fn(x):
            with ThreadPoolExecutor(1) as pool: return x * pool.submit(gains.read).result()
        """,
        data=EDIT_DATA,
    ),
    "array_read_through_lru_cache": Kind(
        """
        import functools
        gains = af.open("gains.zarr"); load = functools.lru_cache(lambda: gains.read())
        fn = lambda x: x * load()
        """,
        data=EDIT_DATA,
    ),
    "array_in_kwargs": Kind(
        "fn, kwargs = lambda x, gains: x * gains.read(), {'gains': af.open('gains.zarr')}", data=EDIT_DATA
    ),
    "array_attrs": Kind("gains = af.open('gains.zarr'); fn = lambda x: x * gains.attrs['gain']", data=EDIT_ATTRS),
    "array_to_xarray": Kind(
        "gains = af.open('gains.zarr').to_xarray(); fn = lambda x: x * gains.values", data=EDIT_DATA
    ),
    "xarray_backend_values": Kind(
        """
        import xarray as xr
        gains = xr.open_dataset("gains.zarr", engine="arrayflow")
        fn = lambda x: x * gains["data"].values
        """,
        data=EDIT_DATA,
    ),
    "xarray_backend_chunks": Kind(
        """
        import xarray as xr
        gains = xr.open_dataset("gains.zarr", engine="arrayflow", chunks={})
        fn = lambda x: x * gains["data"].values
        """,
        data=EDIT_DATA,
    ),
}

# A lock guards each object that two tasks cannot use at once.
OPAQUE = {
    "opaque_opencv": Kind(
        """
        import threading, cv2
        equalizer, LOCK = cv2.createCLAHE($0, (1, 1)), threading.Lock()
        def fn(x):
            with LOCK: return x + equalizer.apply(np.arange(1024).reshape(32, 32).astype("uint8") % 4)[0, :4]
        """,
        opaque="equalizer",
    ),
    "opaque_open_file": Kind(
        """
        import threading
        gain_text, LOCK = open("gain.txt"), threading.Lock()
        def fn(x):
            with LOCK: gain_text.seek(0); return x * int(gain_text.read())
        """,
        data="import pathlib; pathlib.Path('gain.txt').write_text('$')",
        opaque="gain_text",
    ),
    "opaque_h5py": Kind(
        "import h5py; flat_field = h5py.File('gains.h5')['gains']; fn = lambda x: x * flat_field[:]",
        data="""
        import h5py
        with h5py.File("gains.h5", "w") as file: file["gains"] = np.full(4, $)
        """,
        opaque="flat_field",
    ),
    "opaque_zarr": Kind(
        "import zarr; band_gains = zarr.open_array('gains.zarr', mode='r'); fn = lambda x: x * band_gains[:]",
        data=EDIT_DATA,
        opaque="band_gains",
    ),
    "opaque_xarray_of_another_backend": Kind(
        """
        import xarray as xr
        calibration = xr.open_dataset("gains.nc", engine="h5netcdf")
        fn = lambda x: x * calibration["gains"].values
        """,
        data="import xarray as xr; xr.Dataset({'gains': ('band', [$] * 4)}).to_netcdf('gains.nc', engine='h5netcdf')",
        opaque="calibration",
    ),
    "opaque_ctypes": Kind(
        """
        import ctypes, ctypes.util
        native_curve = ctypes.CDLL(ctypes.util.find_library("m")).$
        native_curve.argtypes, native_curve.restype = [ctypes.c_double], ctypes.c_double
        fn = lambda x: x * native_curve(1.0)
        """,
        values=("sin", "cos"),
        opaque="native_curve",
    ),
    "opaque_sqlite": Kind(
        """
        import sqlite3, threading
        catalogue, LOCK = sqlite3.connect("gains.db", check_same_thread=False), threading.Lock()
        def fn(x):
            with LOCK: return x * catalogue.execute("pragma user_version").fetchone()[0]
        """,
        data="import sqlite3; db = sqlite3.connect('gains.db'); db.execute('pragma user_version = $'); db.close()",
        opaque="catalogue",
    ),
    "opaque_npz": Kind(
        """
        import threading
        weights, LOCK = np.load("weights.npz"), threading.Lock()
        def fn(x):
            with LOCK: return x * weights["gain"]
        """,
        data="np.savez('weights.npz', gain=$)",
        opaque="weights",
    ),
    "opaque_subclasses": Kind(
        """
        class Step: pass
        class Scale(Step): gain = $
        fn = lambda x: x * Step.__subclasses__()[0].gain
        """,
        opaque="subclasses",
    ),
    "opaque_generator": Kind(
        """
        import itertools, threading
        endless_gains, LOCK = (gain for gain in itertools.repeat($)), threading.Lock()
        def fn(x):
            with LOCK: return x * next(endless_gains)
        """,
        opaque="endless_gains",
    ),
}

KINDS = table(FUNCTIONS, MODULES, WRAPPERS, CLASSES, CONTAINERS, STANDARD_LIBRARY, NUMPY, LIBRARIES, TRACKED, OPAQUE)
