package experts

import (
	"cmp"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/tensor"
)

// The CPU takes the experts in turn, and all cores share each one's product.

var exact = ops.Arg{Kind: ops.Text, Text: "exact"}

// asArray returns numbers, of which there are some, in the shape of a view.
func asArray(m ops.Memory, numbers []int64, like ops.View) cpu.Array {
	return cpu.Array{Data: unsafe.Pointer(&numbers[0]), Layout: tensor.Dense(tensor.Int64, like.Shape, nil), Scope: m.Scope}
}

func readIntegers(m ops.Memory, v ops.View) ([]int64, error) {
	if v.Count() == 0 {
		return nil, nil
	}
	numbers := cpu.Make[int64](m.Scope, v.Count())
	return numbers, cpu.Convert(asArray(m, numbers, v), m.Array(v))
}

func readOffsets(m ops.Memory, v ops.View, rows int64) ([]int64, error) {
	offsets, err := readIntegers(m, v)
	var last int64
	for i, offset := range offsets {
		if offset < last || offset > rows {
			return nil, cmp.Or(err, fault.New(fault.Value, "offsets[%d] is %d, but offsets must not decrease, and must be from 0 to the %d rows", i, offset, rows))
		}
		last = offset
	}
	return offsets, err
}

// multiply applies one expert's layer. out may have the type that x is summed in.
func (l layer) multiply(m ops.Memory, out, x ops.View, expert int64) error {
	if out.Count() == 0 {
		return nil
	}
	var none, bias ops.Arg
	if l.bias.Present() {
		bias = at(l.bias.View, expert).AsArg()
	}
	weight := at(l.weight.View, expert).AsArg()
	if l.isQuantized() {
		return quantized.QuantizedLinear.CPU([]ops.Arg{x.AsArg(), weight, l.order, l.format, bias, none, none, none}, []ops.View{out})(m)
	}
	return matmul.Linear.CPU([]ops.Arg{x.AsArg(), weight, bias, none, none, exact}, []ops.View{out})(m)
}

func (g grouped) onCPU(m ops.Memory, out ops.View) error {
	rows := g.x.Shape[0]
	offsets, err := readOffsets(m, g.offsets, rows)
	if err != nil {
		return err
	}
	for _, outside := range []ops.View{slice(out, 0, 0, offsets[0]), slice(out, 0, offsets[g.experts], rows-offsets[g.experts])} {
		if err == nil && outside.Count() > 0 {
			err = elementwise.ZeroOnCPU(outside)(m)
		}
	}
	for expert := int64(0); expert < g.experts && err == nil; expert++ {
		first, count := offsets[expert], offsets[expert+1]-offsets[expert]
		err = g.multiply(m, slice(out, 0, first, count), slice(g.x, 0, first, count), expert)
	}
	return err
}

func (g gradient) onCPU(m ops.Memory) error {
	offsets, err := readOffsets(m, g.offsets, g.x.Shape[0])
	for expert := int64(0); expert < g.out.Shape[0] && err == nil; expert++ {
		first, count := offsets[expert], offsets[expert+1]-offsets[expert]
		factors := []ops.Arg{transposed(slice(g.grad, 0, first, count)).AsArg(), slice(g.x, 0, first, count).AsArg(), exact}
		err = matmul.Matmul.CPU(factors, []ops.View{at(g.out, expert)})(m)
	}
	return err
}
