package matmul

import (
	"maps"
	"slices"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// activations gives each one's formula in kernels/common/activation.cuh, which is a template on the result's type.
var activations = map[string]string{"relu": "Relu", "gelu": "Gelu", "gelu_tanh": "GeluTanh", "silu": "Silu"}

// ActivationParam names the activation in a product's epilogue.
var ActivationParam = ops.Param{Name: "activation", Role: ops.Word, Optional: true, Choices: slices.Sorted(maps.Keys(activations))}

// ActivationFormula spells an activation, or the lack of one, for a kernel whose result has that type.
func ActivationFormula(activation string, result tensor.DType) string {
	if activation == "" {
		return "Identity"
	}
	return ops.Template(activations[activation], result)
}

// Activate applies an activation, if there is one, in place. buffer is as long as run.
func Activate[T vec.Float](activation string, run, buffer []T) {
	switch activation {
	case "relu":
		for i, x := range run {
			run[i] = max(x, 0) // which keeps NaN
		}
	case "gelu":
		vec.Gelu(run, run, nil)
	case "gelu_tanh":
		vec.GeluTanh(run, run, nil)
	case "silu":
		for i := range buffer {
			buffer[i] = 1
		}
		vec.SiluMul(run, run, buffer)
	}
}
