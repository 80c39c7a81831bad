// Package samples has the GPUs and arguments of the sample calls, which each operation declares in [ops.Op.Samples].
package samples

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// GPUs are the oldest architecture that is served, the newest, and two between.
var GPUs = []driver.Properties{
	{Name: "T4", Arch: 75, SMs: 40, ThreadsPerSM: 1024, SharedPerBlock: 64 << 10, L2Bytes: 4 << 20, Cluster: 1},
	{Name: "A100", Arch: 80, SMs: 108, ThreadsPerSM: 2048, SharedPerBlock: 163 << 10, L2Bytes: 40 << 20, Cluster: 1},
	{Name: "H100", Arch: 90, SMs: 132, ThreadsPerSM: 2048, SharedPerBlock: 227 << 10, L2Bytes: 50 << 20, Cluster: 8},
	{Name: "RTX 5090", Arch: 120, SMs: 170, ThreadsPerSM: 1536, SharedPerBlock: 99 << 10, L2Bytes: 96 << 20, Cluster: 8},
}

// Call is an operation with its arguments.
type Call struct {
	Op   *ops.Op
	Args []ops.Arg
}

// Array returns a row-major argument.
func Array(t tensor.DType, shape ...int64) ops.Arg {
	return ops.View{Layout: tensor.Dense(t, shape, nil)}.AsArg()
}

// None is that argument.
var None ops.Arg

// Setting returns an integer setting.
func Setting(n int64) ops.Arg { return ops.Arg{Kind: ops.Int, Int: n} }

// Text returns a setting that is a word.
func Text(word string) ops.Arg { return ops.Arg{Kind: ops.Text, Text: word} }

// Long is the length of a sum that kernels promote or split.
const Long = 1 << 18

// Layouts returns a row-major array of the shape and, for one type of each width up to 32 bits, one in each other layout
// that leads to another kernel.
func Layouts(t tensor.DType, shape ...int64) []ops.Arg {
	dense := Array(t, shape...)
	if t != tensor.Uint8 && t != tensor.Float16 && t != tensor.Float32 {
		return []ops.Arg{dense}
	}
	stepped, padded := dense.Clone(), dense.Clone()
	for i := range shape {
		stepped.Strides[i] *= 2
	}
	padded.Strides[0] += 64
	huge := slices.Concat([]int64{1 << 31}, shape[1:])
	return []ops.Arg{dense, dense.Moved(t.Size()).AsArg(), dense.With(stepped).AsArg(), dense.With(padded).AsArg(),
		Array(t, huge...)}
}

// Calls returns the sample calls of every registered operation, and of any others.
func Calls(others ...*ops.Op) (calls []Call) {
	for _, op := range append(ops.All(), others...) {
		if op.Samples == nil {
			continue
		}
		op.Samples(func(args ...ops.Arg) {
			args = slices.Clone(args)
			for i := range args {
				args[i].Buffer = i
			}
			calls = append(calls, Call{op, args})
		})
	}
	return calls
}
