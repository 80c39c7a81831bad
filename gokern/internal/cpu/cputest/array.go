// Package cputest helps to test the CPU back end. It makes arrays with awkward layouts and values,
// and has a slow, exact arithmetic that shares no code with the real one.
package cputest

import (
	"encoding/binary"
	"iter"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/tensor"
)

// Shapes covers no axes, tails of vectors and of tiles, short rows, and many short axes.
var Shapes = []tensor.Shape{
	{}, {1}, {2}, {3}, {257}, {2051}, {1, 1}, {700, 3}, {3, 700}, {35, 67}, {2, 300}, {5, 1, 13},
	{400, 2, 3}, {3, 17, 20}, {2, 3, 2, 3, 2},
}

// Rand returns a generator that gives the same sequence in every run.
func Rand() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

const (
	guardBytes = 64
	guardValue = 0xa5
)

// Array is an array that owns its memory. Whatever is not an element holds a guard pattern.
type Array struct {
	cpu.Array
	memory []byte
	origin int64 // where the element at index zero is
}

// New returns an array with the given layout, whose elements too hold the guard pattern.
func New(l tensor.Layout) Array {
	lo, hi := l.Extent()
	memory := slices.Repeat([]byte{guardValue}, int(hi-lo+2*guardBytes+7)&^7)
	origin := guardBytes - lo
	return Array{cpu.Array{Data: unsafe.Pointer(&memory[origin]), Layout: l}, memory, origin}
}

// Dense returns a row-major array from [New].
func Dense(t tensor.DType, shape ...int64) Array { return New(tensor.Dense(t, shape, nil)) }

// Of returns a row-major array of the values, converted to t.
func Of(t tensor.DType, shape tensor.Shape, values ...float64) Array {
	a := Dense(t, shape...)
	for index := range Indices(shape) {
		a.Set(index, Float(values[0]).To(t))
		values = values[1:]
	}
	return a
}

// RandomLayout returns a row-major layout, or one whose axes are permuted, spaced out or reversed.
func RandomLayout(rng *rand.Rand, t tensor.DType, shape tensor.Shape) tensor.Layout {
	kind := rng.IntN(6)
	var order []int
	if kind >= 4 {
		order = rng.Perm(len(shape))
	}
	if kind != 3 && kind != 5 {
		return tensor.Dense(t, shape, order)
	}
	parent, steps := slices.Clone(shape), make([]int64, len(shape))
	for axis := range shape {
		steps[axis] = []int64{1, 1, -1, 2}[rng.IntN(4)]
		parent[axis] = shape[axis]*max(steps[axis], 1) + rng.Int64N(2)
	}
	l := tensor.Dense(t, parent, order)
	for axis, step := range steps {
		l.Shape[axis], l.Strides[axis] = shape[axis], l.Strides[axis]*step
	}
	return l
}

// Random returns an array with a [RandomLayout], full of values from [RandomValue].
func Random(rng *rand.Rand, t tensor.DType, shape tensor.Shape) Array {
	a := New(RandomLayout(rng, t, shape))
	for index := range Indices(shape) {
		a.Set(index, RandomValue(rng, t))
	}
	return a
}

// RandomOperand returns a [Random] array that broadcasts to shape.
func RandomOperand(rng *rand.Rand, t tensor.DType, shape tensor.Shape) Array {
	if rng.IntN(2) == 0 {
		return Random(rng, t, shape)
	}
	own := slices.Clone(shape[rng.IntN(len(shape)+1)*rng.IntN(2):])
	for axis := range own {
		if rng.IntN(3) == 0 {
			own[axis] = 1
		}
	}
	a := Random(rng, t, own)
	if rng.IntN(4) == 0 {
		a.Layout = a.BroadcastTo(shape)
	}
	return a
}

// Indices yields every index of shape in row-major order, in one slice that it reuses.
func Indices(shape tensor.Shape) iter.Seq[[]int64] {
	return func(yield func([]int64) bool) {
		index := make([]int64, len(shape))
		for n := shape.Count(); n > 0 && yield(index); n-- {
			for axis := len(shape) - 1; axis >= 0; axis-- {
				if index[axis] = (index[axis] + 1) % shape[axis]; index[axis] != 0 {
					break
				}
			}
		}
	}
}

// element returns the bytes at an index of any shape that a broadcasts to.
func (a Array) element(index []int64) []byte {
	offset := a.origin
	for axis, i := range index[len(index)-a.Rank():] {
		offset += i % a.Shape[axis] * a.Strides[axis]
	}
	return a.memory[offset:][:a.Type.Size()]
}

// Get returns the element at an index of any shape that a broadcasts to.
func (a Array) Get(index []int64) Value {
	var word [8]byte
	copy(word[:], a.element(index))
	return Value{a.Type, binary.LittleEndian.Uint64(word[:])}
}

// Set stores v's bits at an index.
func (a Array) Set(index []int64, v Value) {
	var word [8]byte
	binary.LittleEndian.PutUint64(word[:], v.Bits)
	copy(a.element(index), word[:])
}

// Clone returns an array with the same layout and content in memory of its own.
func (a Array) Clone() Array {
	c := New(a.Layout)
	copy(c.memory, a.memory)
	return c
}

// Check fails the test unless err is nil, each element is the [Value.Same] as want says, and nothing
// else was written. The inputs are for the message.
func (a Array) Check(t testing.TB, err error, want func(index []int64) Value, inputs ...cpu.Array) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v from %v: %v", a.Array, inputs, err)
	}
	expected := New(a.Layout)
	for index := range Indices(a.Shape) {
		got := a.Get(index)
		if want := want(index); !got.Same(want) {
			t.Fatalf("%v from %v: at %v got %#x, want %#x", a.Array, inputs, index, got.Bits, want.Bits)
		}
		expected.Set(index, got)
	}
	if string(a.memory) != string(expected.memory) {
		t.Fatalf("%v from %v: memory outside the elements was written", a.Array, inputs)
	}
}

// Benchmark times run, counting the bytes of the arrays as its traffic.
func Benchmark(b *testing.B, name string, run func() error, arrays ...Array) {
	b.Run(name, func(b *testing.B) {
		var traffic int64
		for _, a := range arrays {
			traffic += a.Bytes()
		}
		b.SetBytes(traffic)
		b.ReportAllocs()
		for b.Loop() {
			if err := run(); err != nil {
				b.Fatal(err)
			}
		}
	})
}
