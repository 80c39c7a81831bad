package projections

import (
	"slices"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/tensor"
)

// This file computes a call by one product for each layer, which serves every type, layout and device.

// product returns the call of one layer alone.
func (l layer) product(x, activation ops.Arg, precision ops.Precision) (*ops.Op, []ops.Arg) {
	var none ops.Arg
	if l.isQuantized() {
		return quantized.QuantizedLinear, []ops.Arg{x, l.weight, l.order, l.format, l.bias, none, activation, none}
	}
	return matmul.Linear, []ops.Arg{x, l.weight, l.bias, activation, none, precision.AsArg()}
}

// eachProduct visits the layers' products that have any outputs, with the arrays that take them.
func (c call) eachProduct(into []ops.View, visit func(op *ops.Op, args []ops.Arg, out []ops.View)) {
	activation := c.activation
	for i, l := range c.layers {
		if op, args := l.product(c.x, activation, c.precision); l.n > 0 {
			visit(op, args, into[i:i+1])
		}
		activation = ops.Arg{}
	}
}

// columns returns each layer's part of a result that has them side by side.
func (c call) columns(out ops.View) (parts []ops.View) {
	last := out.Rank() - 1
	for _, l := range c.layers {
		part := out.With(out.Clone())
		part.Shape[last] = l.n
		parts, out = append(parts, part), out.Moved(l.n*out.Strides[last])
	}
	return parts
}

// planComposed leaves any error to the Builder.
func (c call) planComposed(b *ops.Builder, out ops.View) {
	multiply := func(op *ops.Op, args []ops.Arg, out []ops.View) { _, _ = b.Call(op, out, args...) }
	if !c.gated {
		c.eachProduct(c.columns(out), multiply)
		return
	}
	gate := b.Scratch(tensor.Dense(out.Type, out.Shape, nil))
	c.eachProduct([]ops.View{gate, out}, multiply)
	_, _ = b.Call(elementwise.Mul, []ops.View{out}, gate.AsArg(), out.AsArg())
}

// onCPU keeps a gated call's two products in the type that they are summed in, so that the result is rounded once.
func (c call) onCPU(out ops.View) ops.Task {
	return func(m ops.Memory) (err error) {
		run := func(op *ops.Op, args []ops.Arg, out []ops.View) {
			if err == nil {
				err = op.CPU(args, out)(m)
			}
		}
		if !c.gated {
			c.eachProduct(c.columns(out), run)
			return err
		}
		gate := ops.View{Layout: tensor.Dense(out.Type.Compute(), out.Shape, nil), Buffer: len(m.Buffers)}
		up := gate.Moved(gate.Bytes())
		m.Buffers = append(slices.Clip(m.Buffers), unsafe.Pointer(&cpu.Make[uint64](m.Scope, gate.Bytes()/4)[0]))
		c.eachProduct([]ops.View{gate, up}, run)
		run(elementwise.Mul, []ops.Arg{gate.AsArg(), up.AsArg()}, []ops.View{gate})
		if err != nil {
			return err
		}
		return cpu.Convert(m.Array(out), m.Array(gate))
	}
}
