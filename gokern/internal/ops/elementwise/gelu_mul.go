package elementwise

import (
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

const geluMulPrelude = `#include "elementwise/gelu_mul.cuh"`

// GeluMul is gelu(gate) * up.
var GeluMul = ops.Register(arithmetic{
	name: "gelu_mul", operands: []string{"gate", "up"}, types: tensor.Floats, flops: 9, prelude: geluMulPrelude,
	form: form{"GeluMul<Gelu<%s>>", cpuGeluMul.Map}, tanh: &form{"GeluMul<GeluTanh<%s>>", cpuGeluTanhMul.Map},
	samples: geluMulSamples(2),
}.op())

// GeluMulBackward gives the gradients of gate and of up, as [SiluMulBackward] does.
var GeluMulBackward = ops.Register(&ops.Op{
	Name: "gelu_mul_backward", Family: family, Internal: true,
	Params:  []ops.Param{{Name: "grad"}, {Name: "gate", Role: ops.Operand}, {Name: "up", Role: ops.Operand}, approximate},
	Results: []ops.Result{gradient("gate_grad", "gate", "up"), gradient("up_grad", "gate", "up")},
	Shapes:  "grad[*shape] gate~[*shape] up~[*shape] -> [*shape] [*shape]",
	Refine:  refineBackward,
	GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
		formula := "GeluMulBackward<Gelu<%s>, GeluBackward<%s>>"
		if args[3].Text == "tanh" {
			formula = "GeluMulBackward<GeluTanh<%s>, GeluTanhBackward<%s>>"
		}
		m := backwardMap("gelu_mul_backward", formula, out[0])
		m.Prelude = geluMulPrelude
		m.planPair(b, args[:3], out...)
		return nil
	},
	CPU: func(args []ops.Arg, out []ops.View) ops.Task {
		forward, derivative := &cpuGeluMul, cpuBackward["gelu"]
		if args[3].Text == "tanh" {
			forward, derivative = &cpuGeluTanhMul, cpuBackward["gelu_tanh"]
		}
		gateGrad := cpu.Kernels{Float32: timesFourth(derivative.Float32), Float64: timesFourth(derivative.Float64)}
		return func(m ops.Memory) error {
			in := arrays(m, args[:3])
			grad, gate, up, noBias := in[0], in[1], in[2], cpu.Scalar(new(float64))
			if err := gateGrad.Map(m.Array(out[0]), []cpu.Array{grad, gate, noBias, up}); err != nil {
				return err
			}
			return forward.Map(m.Array(out[1]), []cpu.Array{gate, grad})
		}
	},
	Samples: geluMulSamples(3),
})

func geluMulSamples(arrays int) func(add func(...ops.Arg)) {
	return func(add func(...ops.Arg)) {
		for i, t := range tensor.Floats {
			x := samples.Array(t, 64, 768)
			add(append([]ops.Arg{x, x, x}[:arrays], samples.Text(approximate.Choices[i%2]))...)
		}
	}
}

var (
	cpuGeluMul     = cpu.Kernels{Float32: gatedRuns(vec.Gelu[float32]), Float64: gatedRuns(vec.Gelu[float64])}
	cpuGeluTanhMul = cpu.Kernels{Float32: gatedRuns(vec.GeluTanh[float32]), Float64: gatedRuns(vec.GeluTanh[float64])}
)

// gatedRuns returns the kernel for activation(in[0]) * in[1]. It goes through a buffer, since dst may be in[1].
func gatedRuns[T vec.Float](activation func(dst, x, bias []T)) cpu.Kernel[T] {
	return func(dst []T, in cpu.Runs[T]) {
		buffers := derivativePool.Get().(*derivativeBuffers)
		defer derivativePool.Put(buffers)
		for lo := 0; lo < len(dst); lo += derivativeRun {
			hi := min(lo+derivativeRun, len(dst))
			activated := vec.View[T](unsafe.Pointer(&buffers.spare), hi-lo)
			activation(activated, in[0][lo:hi], nil)
			vec.Mul(dst[lo:hi], activated, in[1][lo:hi])
		}
	}
}

// timesFourth returns a kernel of three inputs times one more, which dst is not.
func timesFourth[T vec.Float](kernel cpu.Kernel[T]) cpu.Kernel[T] {
	return func(dst []T, in cpu.Runs[T]) {
		kernel(dst, in)
		vec.Mul(dst, dst, in[3])
	}
}
