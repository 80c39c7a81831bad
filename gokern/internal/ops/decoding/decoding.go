// Package decoding holds the small operations round the products and the attention of a decoder's step.
//
// They trust the indices that package decoder gives them, and take its own arrays as dense. So they are not registered, and
// Python cannot call them.
package decoding

import (
	"unsafe"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

var (
	elements = tensor.Types{tensor.Float16, tensor.BFloat16, tensor.Float32}
	int32s   = tensor.Types{tensor.Int32}
	float32s = tensor.Types{tensor.Float32}
)

// All are the operations, for the tests that compile their samples.
var All = []*ops.Op{Embed, RotateAndCache, ChooseExperts, StepRouter, Adjust, Advance}

func sampleInts(shape ...int64) ops.Arg { return samples.Array(tensor.Int32, shape...) }

func declare(op *ops.Op) *ops.Op {
	op.Family, op.Internal = "decoding", true
	if err := op.Declare(); err != nil {
		panic(op.Name + ": " + err.Error())
	}
	return op
}

// addresses appends the first arguments, one for each name. One that is None takes the first's address.
func addresses(p *ops.Params, args []ops.Arg, names ...string) *ops.Params {
	for i, name := range names {
		p.Address(name, args[i].Or(args[0].View))
	}
	return p
}

// width returns the length of a matrix's rows, or 0 for None.
func width(arg ops.Arg) int64 {
	if arg.Kind == ops.None {
		return 0
	}
	return arg.Shape[1]
}

// tiles returns a grid with a block for each row and each so many of its columns.
func tiles(rows, columns, perBlock, threads int64) driver.Geometry {
	g := ops.Grid(rows, 1, threads)
	g.Grid[1] = ops.CeilDiv(columns, perBlock)
	return g
}

// values returns a dense host array, or nil for None.
func values[T any](m ops.Memory, arg ops.Arg) []T {
	if arg.Kind == ops.None {
		return nil
	}
	return unsafe.Slice((*T)(m.Address(arg.View)), arg.Count())
}
