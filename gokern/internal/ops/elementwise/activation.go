package elementwise

import (
	"fmt"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
)

// The activations.
var (
	Gelu = approximable(
		activation("gelu", "Gelu<%s>", 8, geluCPU, "x"),
		activation("gelu", "GeluTanh<%s>", 8, geluTanhCPU, "x"))

	BiasGelu = approximable(
		activation("bias_gelu", "Biased<Gelu<%s>>", 9, biasGeluCPU, "x", "bias"),
		activation("bias_gelu", "Biased<GeluTanh<%s>>", 9, biasGeluTanhCPU, "x", "bias"))

	SiluMul = activation("silu_mul", "SiluMul<%s>", 5, siluMulCPU, "gate", "up")
)

// activation returns an operation on floats whose formula is a template on the result's type.
func activation(name, formula string, flops int64, onCPU func(cpu.Array, []cpu.Array) error, operands ...string) *ops.Op {
	a := arithmetic{name: name, operands: operands, floatOnly: true, cpu: onCPU, prelude: `#include "common/activation.cuh"`}
	op := a.op()
	op.Check = func(args []ops.Arg) (ops.Spec, error) {
		spec, err := a.check(args)
		if err == nil {
			spec.Flops = flops * spec.Results[0].Count()
		}
		return spec, err
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		typed := a
		typed.formula = fmt.Sprintf(formula, out[0].Type.Short())
		return typed.gpu(b, args, out)
	}
	return op
}

// approximable joins the two forms of GELU, between which one more parameter chooses.
func approximable(exact, tanh *ops.Op) *ops.Op {
	operands := len(exact.Params)
	form := func(args []ops.Arg) *ops.Op {
		return map[string]*ops.Op{"none": exact, "tanh": tanh}[args[operands].Text]
	}
	op := *exact
	op.Params = append(op.Params[:operands:operands], ops.Param{Name: "approximate", Role: ops.Setting})
	op.Check = func(args []ops.Arg) (ops.Spec, error) {
		if form(args) == nil {
			return ops.Spec{}, fault.New(fault.Value, `approximate is %q, but must be "none" or "tanh"`, args[operands].Text)
		}
		return form(args).Check(args[:operands])
	}
	op.GPU = func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		return form(args).GPU(b, args[:operands], out)
	}
	op.CPU = func(args []ops.Arg, out []ops.View) ops.Task { return form(args).CPU(args[:operands], out) }
	return &op
}
