package program

import (
	"unsafe"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Array is memory on a program's device. The zero Array is an argument that is None.
type Array struct {
	Address driver.Address
	tensor.Layout
}

// Present reports whether there is such an array.
func (a Array) Present() bool { return a.Type != tensor.Invalid }

// Arg returns the array as a planner sees it.
func (a Array) Arg() ops.Arg {
	if !a.Present() {
		return ops.Arg{}
	}
	return ops.View{Layout: a.Layout, Phase: int64(a.Address % ops.Alignment)}.AsArg()
}

// Slice returns the indices from lo up to hi of an axis.
func (a Array) Slice(axis int, lo, hi int64) Array {
	if a.Present() {
		a = Array{a.Address + driver.Address(lo*a.Strides[axis]), a.Clone()}
		a.Shape[axis] = hi - lo
	}
	return a
}

// At returns one index of the first axis.
func (a Array) At(index int64) Array {
	return Array{a.Address + driver.Address(index*a.Strides[0]), a.Without(0)}
}

// As returns the start of a dense array in another shape.
func (a Array) As(shape ...int64) Array { return Array{a.Address, tensor.Dense(a.Type, shape, nil)} }

// Values returns the elements of a dense array that the host can reach, or nil if there is none.
func Values[T any](a Array) []T {
	if !a.Present() {
		return nil
	}
	return unsafe.Slice((*T)(a.Address.Pointer()), a.Count())
}

// Arena lays arrays out one after another.
type Arena struct {
	Next driver.Address
}

// New returns a dense array, or none if it would be empty.
func (a *Arena) New(t tensor.DType, shape ...int64) Array {
	array := Array{a.Next, tensor.Dense(t, shape, nil)}
	if array.Count() == 0 {
		return Array{}
	}
	a.Next += driver.Address(ops.RoundUp(array.Bytes(), ops.ScratchAlignment))
	return array
}
