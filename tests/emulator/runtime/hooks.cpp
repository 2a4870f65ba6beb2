// C entry points that forward to Python. Unlike ctypes callbacks they can return with an exception set,
// which is how CuPy's compiled modules expect a CUDA call to fail.

// Declared here so that building needs no Python headers.
extern "C" {
struct PyObject;
extern PyObject _Py_NoneStruct;
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
long PyLong_AsLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
}

namespace {

constexpr int HOOKS = 64;

struct Hook {
  PyObject* handler;
  bool returns_object;
  long failure;
} hooks[HOOKS];

bool detached;

// Every hooked function takes at most 12 integers or pointers. The handler ignores the ones beyond its own.
#define PARAMETERS \
  long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l

__attribute__((noinline)) long call(const Hook& hook, PARAMETERS) {
  if (detached) return hook.returns_object ? Py_IncRef(&_Py_NoneStruct), long(&_Py_NoneStruct) : 0;
  PyObject* result = PyObject_CallFunction(hook.handler, "llllllllllll", ARGUMENTS);
  if (!result) return hook.failure;
  if (hook.returns_object) return long(result);
  const long value = PyLong_AsLong(result);
  Py_DecRef(result);
  return value;
}

template <int INDEX>
long entry(PARAMETERS) {
  return call(hooks[INDEX], ARGUMENTS);
}

template <int INDEX = 0>
void* find_entry(int index) {
  if constexpr (INDEX == HOOKS)
    return nullptr;
  else
    return index == INDEX ? (void*)entry<INDEX> : find_entry<INDEX + 1>(index);
}

Hook float_hook{nullptr, true, 0};

float float_entry(PARAMETERS) {
  PyObject* result = (PyObject*)call(float_hook, ARGUMENTS);
  const float value = result && !detached ? PyFloat_AsDouble(result) : 0;
  Py_DecRef(result);
  return value;
}

}  // namespace

extern "C" void* add_hook(PyObject* handler, bool returns_object, long failure) {
  static int count;
  if (count == HOOKS) return nullptr;
  Py_IncRef(handler);
  hooks[count] = {handler, returns_object, failure};
  return find_entry(count++);
}

// Only one hooked function returns a float.
extern "C" void* set_float_hook(PyObject* handler) {
  Py_IncRef(float_hook.handler = handler);
  return (void*)float_entry;
}

// CuPy's destructors run while the interpreter is taken apart, when the handlers no longer can.
extern "C" void detach() { detached = true; }
