// Remembers the layouts that Go has asked for, so that a repeated call can allocate its results before it enters Go,
// and so enter once. Go still checks and plans every call.
#include <string.h>

#include "binding.h"

enum { ENTRIES = 256 };

static struct {
  gk_shapes shapes;
  PyObject *name, *layouts;
} entries[ENTRIES];

// A float is left out, since no layout depends on its value.
int gk_read_shapes(const gk_call *call, gk_shapes *shapes) {
  int64_t *word = shapes->words;
  for (const gk_value *v = call->values; v < call->values + call->args; ++v) {
    int64_t count = v->kind == GK_ARRAY ? 2 * v->rank : v->kind == GK_TEXT ? v->text.size / 8 + 1 : v->kind == GK_INT;
    if (count >= shapes->words + GK_SHAPE_WORDS - word) return 0;
    *word++ = count << 16 | v->dtype << 8 | v->kind;
    if (v->kind == GK_INT) *word = v->number;
    if (v->kind == GK_TEXT) word[count - 1] = 0, memcpy(word, v->text.data, v->text.size);
    for (int i = 0; v->kind == GK_ARRAY && i < v->rank; ++i) word[2 * i] = v->shape[i], word[2 * i + 1] = v->strides[i];
    word += count;
  }
  shapes->count = word - shapes->words;
  return 1;
}

static int place_of(PyObject *name, const gk_shapes *shapes) {
  uint64_t hash = (uintptr_t)name;
  for (int i = 0; i < shapes->count; ++i) hash = (hash ^ hash >> 32 ^ shapes->words[i]) * 0x9e3779b97f4a7c15ull;
  return (hash >> 40) % ENTRIES;
}

PyObject *gk_recall_layouts(PyObject *name, const gk_shapes *shapes) {
  int i = place_of(name, shapes), same = entries[i].name == name && entries[i].shapes.count == shapes->count;
  for (int w = 0; same && w < shapes->count; ++w) same = entries[i].shapes.words[w] == shapes->words[w];
  return same ? Py_NewRef(entries[i].layouts) : NULL;
}

void gk_remember_layouts(PyObject *name, const gk_shapes *shapes, PyObject *layouts) {
  int i = place_of(name, shapes);
  PyObject *old_name = entries[i].name, *old_layouts = entries[i].layouts;
  entries[i].shapes = *shapes, entries[i].name = Py_NewRef(name), entries[i].layouts = Py_NewRef(layouts);
  Py_XDECREF(old_name);
  Py_XDECREF(old_layouts);
}
