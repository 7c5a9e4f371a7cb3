// Repeats a call that Python has checked before. repeats.py says how, and lays out the roles and the plans.
//
// Whatever is unusual goes to Python, so this file raises no error of its own.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if !defined(__x86_64__) && !(defined(__aarch64__) && defined(__AARCH64EL__))
#error "call_kernel relies on how these two machines pass arguments"
#endif

enum { MOST_SLOTS = 32, MOST_KEY_WORDS = 512, NUMPY_WRITEABLE = 0x400 };
enum { ROLES_BY_PLACE, ROLES_BY_NAME, PLANS, RUN, NDARRAY, DESCRIBE };  // the items of the state
enum { CONSTANTS, MAKERS, LAUNCH, FLOAT_SLOTS, OUTPUTS };               // the items of a plan

typedef struct { unsigned char slot, code, is_keyed, size; } Role;
typedef union { uint64_t bits; float single; double number; } Slot;
typedef struct { int64_t words[MOST_KEY_WORDS]; int count; } Key;

// The start of an array as NumPy's ABI has it, and two structures of DLPack 1.
typedef struct { PyObject_HEAD char *data; int rank; int64_t *shape, *strides; PyObject *base, *dtype; int flags; } NumPyArray;
typedef struct { char *data; int64_t device; int32_t rank, dtype; int64_t *shape, *strides; uint64_t offset; } DLTensor;
typedef struct {
    uint32_t major, minor;
    void *earlier, *allocate, *export_owning, *import_owning;
    int (*describe)(void *, DLTensor *);
} ExchangeTable;

// How to ask a torch tensor about its storage, once torch_storage.py has found that out.
typedef int32_t TorchQuestion(void *handle, int64_t *answer);
static struct { PyTypeObject *type; Py_ssize_t handle_place; TorchQuestion *storage_size, *storage_offset; } torch;

// Returns the C functions that describe this type's tensors, if it has them. The last answers are remembered.
static const ExchangeTable *table_of(PyTypeObject *type) {
    static struct { PyObject *type; const ExchangeTable *table; } known[4];
    static unsigned next;
    for (int i = 0; i < 4; i++)
        if (known[i].type == (PyObject *)type) return known[i].table;
    PyObject *capsule = PyObject_GetAttrString((PyObject *)type, "__dlpack_c_exchange_api__");
    const ExchangeTable *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    if (table && (table->major != 1 || !table->describe)) table = NULL;
    int place = next++ % 4;
    PyObject *forgotten = known[place].type;
    known[place].type = Py_NewRef((PyObject *)type), known[place].table = table;
    Py_XDECREF(forgotten);
    return table;
}

// A torch tensor keeps its description when its storage is freed or shrunk, and so would keep its key.
static int lies_in_its_storage(PyObject *value, const DLTensor *tensor) {
    if (!torch.type || !PyObject_TypeCheck(value, torch.type)) return 1;
    void *handle = (char *)value + torch.handle_place;
    int64_t storage_bytes, first, item_bytes = (tensor->dtype >> 8 & 0xFF) / 8;
    if (torch.storage_size(handle, &storage_bytes) || torch.storage_offset(handle, &first)) return 0;
    int64_t last = first;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (!tensor->shape[axis]) return 1;
        last += (tensor->shape[axis] - 1) * tensor->strides[axis];
    }
    // The address of a view of no memory is its offset from null.
    int has_memory = (uintptr_t)tensor->data + tensor->offset > (uint64_t)(first * item_bytes);
    return has_memory && (last + 1) * item_bytes <= storage_bytes;
}

// Finds a tensor's address, and adds to the key all else that a check could ask about it. The address counts modulo
// `alignment`.
static int read_tensor(PyObject *value, PyObject *state, int alignment, Slot *slot, Key *key) {
    DLTensor tensor = {0};
    int64_t dtype;
    const ExchangeTable *table;
    if ((PyObject *)Py_TYPE(value) == PyTuple_GetItem(state, NDARRAY)) {
        NumPyArray *array = (NumPyArray *)value;
        tensor = (DLTensor){array->data, array->flags & NUMPY_WRITEABLE, array->rank, 0, array->shape, array->strides, 0};
        dtype = (intptr_t)array->dtype;
    } else if ((table = table_of(Py_TYPE(value)))) {
        if (table->describe(value, &tensor) || (tensor.rank && !tensor.strides)) return 0;
        if (!lies_in_its_storage(value, &tensor)) return 0;
        dtype = tensor.dtype;
    } else {  // Python gives the address, and one number that stands for all the rest
        PyObject *pair = PyObject_CallFunctionObjArgs(PyTuple_GetItem(state, DESCRIBE), value, NULL);
        int is_described = pair && pair != Py_None && PyArg_ParseTuple(pair, "kl", &tensor.offset, &dtype);
        Py_XDECREF(pair);
        if (!is_described) return 0;
    }
    slot->bits = (uintptr_t)tensor.data + tensor.offset;
    if (key->count + 5 + 2 * tensor.rank > MOST_KEY_WORDS - 2) return 0;
    int64_t *word = key->words + key->count;
    *word++ = (intptr_t)Py_TYPE(value), *word++ = dtype, *word++ = tensor.device, *word++ = tensor.rank;
    *word++ = slot->bits ? (int64_t)(slot->bits % alignment) : -1;
    for (int axis = 0; axis < tensor.rank; axis++) *word++ = tensor.shape[axis], *word++ = tensor.strides[axis];
    key->count = word - key->words;
    return 1;
}

// Takes only Python's own numbers, and only those that fit.
static int read_scalar(PyObject *value, const Role *role, Slot *slot) {
    if (role->code == '?') return slot->bits = value == Py_True, PyBool_Check(value);
    if (role->code == 'f' || role->code == 'd') {
        if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) return 0;
        double number = PyFloat_AsDouble(value);
        slot->bits = 0;
        if (role->code == 'd') slot->number = number;
        else if (fabs(number) > FLT_MAX && isfinite(number)) return 0;
        else slot->single = (float)number;
        return !PyErr_Occurred();
    }
    if (!PyLong_CheckExact(value)) return 0;
    int overflow, bits = 8 * role->size, is_signed = role->code >= 'a';
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    slot->bits = number;
    if (overflow || (number < 0 && !is_signed)) return 0;
    return bits == 64 || (number < 0 ? ~number : number) >> (bits - is_signed) == 0;
}

// Both machines pass integers and floats in registers of their own, and further integers on the stack in order. A
// function ignores what it has no parameter for, so one type serves every kernel that has up to 8 floats.
static void call_kernel(void *function, const Slot *slots, int count, uint64_t float_slots) {
    uint64_t i[MOST_SLOTS] = {0};
    double f[8] = {0};
    for (int slot = 0, integers = 0, floats = 0; slot < count; slot++)
        if (float_slots >> slot & 1) f[floats++] = slots[slot].number;
        else i[integers++] = slots[slot].bits;
#define TYPES(T) T, T, T, T, T, T, T, T
#define EIGHT(a) (a)[0], (a)[1], (a)[2], (a)[3], (a)[4], (a)[5], (a)[6], (a)[7]
    typedef void Kernel(TYPES(double), TYPES(uint64_t), TYPES(uint64_t), TYPES(uint64_t), TYPES(uint64_t));
    Py_BEGIN_ALLOW_THREADS
    ((Kernel *)function)(EIGHT(f), EIGHT(i), EIGHT(i + 8), EIGHT(i + 16), EIGHT(i + 24));
    Py_END_ALLOW_THREADS
}

static PyObject *outputs_of(PyObject *plan, PyObject **objects) {
    PyObject *slots = PyTuple_GetItem(plan, OUTPUTS);
    Py_ssize_t count = PyTuple_Size(slots);
    if (count < 2) return Py_NewRef(count ? objects[PyLong_AsLong(PyTuple_GetItem(slots, 0))] : Py_None);
    PyObject *outputs = PyTuple_New(count);
    for (Py_ssize_t i = 0; outputs && i < count; i++)
        PyTuple_SetItem(outputs, i, Py_NewRef(objects[PyLong_AsLong(PyTuple_GetItem(slots, i))]));
    return outputs;
}

// Returns NULL with no error set if nothing has run, and Python must take over.
static PyObject *follow(PyObject *plan, PyObject *state, PyObject **objects, Slot *slots) {
    PyObject *constants = PyTuple_GetItem(plan, CONSTANTS), *makers = PyTuple_GetItem(plan, MAKERS);
    PyObject *launch = PyTuple_GetItem(plan, LAUNCH), *made[MOST_SLOTS], *result = NULL;
    int count = PyBytes_Size(constants) / sizeof(Slot), made_count = 0;
    const char *known = PyBytes_AsString(constants);
    for (Py_ssize_t i = 0; i < PyTuple_Size(makers); i++) {
        PyObject *maker = PyTuple_GetItem(makers, i), *tensor = PyObject_CallNoArgs(PyTuple_GetItem(maker, 1));
        long slot = PyLong_AsLong(PyTuple_GetItem(maker, 0));
        Key unused;
        unused.count = 0;
        if (tensor) objects[slot] = made[made_count++] = tensor;
        if (!tensor || !read_tensor(tensor, state, 1, &slots[slot], &unused) || !slots[slot].bits) {
            PyErr_Clear();
            goto done;
        }
    }
    for (int slot = 0; slot < count; slot++)
        if (!objects[slot]) memcpy(&slots[slot], known + slot * sizeof(Slot), sizeof(Slot));
    if (PyLong_CheckExact(launch)) {
        call_kernel(PyLong_AsVoidPtr(launch), slots, count, PyLong_AsUnsignedLongLong(PyTuple_GetItem(plan, FLOAT_SLOTS)));
    } else {
        PyObject *values = PyBytes_FromStringAndSize((char *)slots, count * sizeof(Slot));
        PyObject *nothing = values ? PyObject_CallFunctionObjArgs(launch, values, NULL) : NULL;
        Py_XDECREF(values);
        if (!nothing) goto done;
        Py_DECREF(nothing);
    }
    result = outputs_of(plan, objects);
done:
    while (made_count) Py_DECREF(made[--made_count]);
    return result;
}

static PyObject *run_in_python(PyObject *state, PyObject *key, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    PyObject *positional = PyTuple_New(count + 1), *keywords = PyDict_New(), *result = NULL;
    int is_whole = positional && keywords;
    for (Py_ssize_t i = 0; is_whole && i <= count; i++) PyTuple_SetItem(positional, i, Py_NewRef(i ? args[i - 1] : key));
    for (Py_ssize_t i = 0; is_whole && names && i < PyTuple_Size(names); i++)
        is_whole = !PyDict_SetItem(keywords, PyTuple_GetItem(names, i), args[count + i]);
    if (is_whole) result = PyObject_Call(PyTuple_GetItem(state, RUN), positional, keywords);
    Py_XDECREF(positional);
    Py_XDECREF(keywords);
    return result;
}

static PyObject *enqueue(PyObject *state, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    PyObject *by_place = PyTuple_GetItem(state, ROLES_BY_PLACE), *by_name = PyTuple_GetItem(state, ROLES_BY_NAME);
    PyObject *objects[MOST_SLOTS] = {0};
    Slot slots[MOST_SLOTS];
    Key key;
    key.count = 0;
    int is_usual = count <= PyTuple_Size(by_place);
    for (Py_ssize_t i = 0, all = count + (names ? PyTuple_Size(names) : 0); is_usual && i < all; i++) {
        PyObject *found = i < count ? PyTuple_GetItem(by_place, i) : PyDict_GetItem(by_name, PyTuple_GetItem(names, i - count));
        const Role *role = found ? (const Role *)PyBytes_AsString(found) : NULL;
        is_usual = role && !objects[role->slot] && key.count < MOST_KEY_WORDS - 2;
        if (!is_usual) break;
        Slot *slot = &slots[role->slot];
        objects[role->slot] = args[i];
        key.words[key.count++] = role->slot;
        is_usual = role->code == 'T' ? read_tensor(args[i], state, 2 * role->size, slot, &key) : read_scalar(args[i], role, slot);
        if (is_usual && role->is_keyed) key.words[key.count++] = slot->bits;
    }
    if (!is_usual) return PyErr_Clear(), run_in_python(state, Py_None, args, count, names);
    PyObject *text = PyBytes_FromStringAndSize((char *)key.words, key.count * sizeof(int64_t));
    if (!text) return NULL;
    // The plan is held, since it keeps the kernel's code loaded while other threads run.
    PyObject *plan = Py_XNewRef(PyDict_GetItem(PyTuple_GetItem(state, PLANS), text));
    PyObject *result = plan ? follow(plan, state, objects, slots) : NULL;
    if (!result && !PyErr_Occurred()) result = run_in_python(state, text, args, count, names);
    Py_XDECREF(plan);
    Py_DECREF(text);
    return result;
}

static PyObject *make(PyObject *module, PyObject *state) {
    static PyMethodDef method = {"enqueue", (PyCFunction)(void (*)(void))enqueue, METH_FASTCALL | METH_KEYWORDS, NULL};
    return PyCFunction_New(&method, state);
}

static PyObject *learn_torch(PyObject *module, PyObject *args) {
    PyObject *type;
    unsigned long size, offset;
    if (!PyArg_ParseTuple(args, "O!nkk", &PyType_Type, &type, &torch.handle_place, &size, &offset)) return NULL;
    torch.storage_size = (TorchQuestion *)size, torch.storage_offset = (TorchQuestion *)offset;
    torch.type = (PyTypeObject *)Py_NewRef(type);
    return Py_NewRef(Py_None);
}

static PyObject *knows_torch(PyObject *module, PyObject *nothing) { return PyBool_FromLong(torch.type != NULL); }

PyMODINIT_FUNC PyInit_repeat_call(void) {
    static PyMethodDef methods[] = {
        {"make", make, METH_O, "Return the enqueue function of a state."},
        {"learn_torch", learn_torch, METH_VARARGS, "Take torch's tensor type, its handle's place, and two functions."},
        {"knows_torch", knows_torch, METH_NOARGS, "Say whether learn_torch has been called."},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "repeat_call", .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "MOST_SLOTS", MOST_SLOTS)) Py_CLEAR(module);
    return module;
}
