package ops

import (
	"math"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/tensor"
)

// Pointer is an address on the host or a GPU.
type Pointer = unsafe.Pointer

// Alignment is the widest access in bytes, and so all that a plan knows of an address.
const Alignment = 16

// constantBuffer is the Buffer of a number that the planner chose itself.
const constantBuffer = -1

// View is an array in one of a call's buffers. Plans refer to memory only through views, which is what
// lets one plan serve every call with the same shapes.
type View struct {
	tensor.Layout
	Buffer  int
	Offset  int64 // in bytes from the buffer's address
	Phase   int64 // the view's own address modulo Alignment
	Swapped bool  // the bytes of each element are in the other order
}

// Task is work on the host.
type Task func(m Memory) error

// Memory is where a call's views are.
type Memory struct {
	Buffers []Pointer  // the arguments, the results, then the scratch
	Scope   *cpu.Scope // of the work on the host
}

// Array returns a view's memory as the CPU back end takes it.
func (m Memory) Array(v View) cpu.Array {
	return cpu.Array{Data: m.Address(v), Layout: v.Layout, Scope: m.Scope}
}

// Address returns where the view's element at index zero is.
func (m Memory) Address(v View) Pointer { return unsafe.Add(m.Buffers[v.Buffer], v.Offset) }

// Float returns the value of a number, the caller's or a [Constant].
func (m Memory) Float(a Arg) float64 {
	bits := uint64(a.Int)
	if a.Buffer != constantBuffer {
		bits = *(*uint64)(m.Address(a.View))
	}
	return math.Float64frombits(ConvertNumber(bits, a.Type, tensor.Float64))
}

// Present reports whether there is such an array. An argument that is None, and a result that a call lacks, are not.
func (v View) Present() bool { return v.Type != tensor.Invalid }

// Or returns the view if it is present, and otherwise another to stand in for it in a kernel's parameters.
func (v View) Or(other View) View {
	if v.Present() {
		return v
	}
	return other
}

// Moved returns the view that starts the given number of bytes further on.
func (v View) Moved(bytes int64) View {
	v.Offset += bytes
	v.Phase = (v.Phase + bytes) & (Alignment - 1)
	return v
}

// With returns the view of the same address with another layout.
func (v View) With(layout tensor.Layout) View {
	v.Layout = layout
	return v
}

// WithAnAxis returns a 0-d view as a row of one element, and any other as it is.
func (v View) WithAnAxis() View {
	if v.Rank() > 0 {
		return v
	}
	return v.With(tensor.Dense(v.Type, tensor.Shape{1}, nil))
}

// AsArg returns the view as an array argument.
func (v View) AsArg() Arg { return Arg{Kind: Array, View: v} }

// Constant returns a number for a kernel that comes from the planner rather than the caller.
func Constant(value float64) Arg {
	view := View{Layout: tensor.Layout{Type: tensor.Float64}, Buffer: constantBuffer}
	return Arg{Kind: Float, View: view, Int: int64(math.Float64bits(value))}
}
