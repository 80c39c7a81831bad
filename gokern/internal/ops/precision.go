package ops

import (
	"strings"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/tensor"
)

// Precision is how a call lets float32 operands be multiplied. It is a permission: a planner may be more exact where that is
// as fast, and the CPU always is.
type Precision string

// The precisions, as users spell them.
const (
	Exact  Precision = "exact"
	TF32   Precision = "tf32"   // operands are rounded to 10 bits of mantissa
	TF32x3 Precision = "tf32x3" // three TF32 products, as in kernels/common/tf32x3.cuh
)

// PrecisionParam declares the parameter, which takes [Exact] and those others.
func PrecisionParam(others ...Precision) Param {
	p := Param{Name: "precision", Role: Word, Choices: []string{string(Exact)}}
	for _, other := range others {
		p.Choices = append(p.Choices, string(other))
	}
	return p
}

// PrecisionOf reads its argument, for operands of that type. Only float32 is ever anything but [Exact].
func PrecisionOf(arg Arg, t tensor.DType) Precision {
	if t != tensor.Float32 || arg.Text == "" {
		return Exact
	}
	return Precision(arg.Text)
}

// AsArg returns the argument that asks for it.
func (p Precision) AsArg() Arg { return Arg{Kind: Text, Text: string(p)} }

// IsDataCentre reports whether a GPU is an A100 or one of its successors. Their tensor cores multiply float64 at least as fast
// as their CUDA cores, and TF32 some eight times as fast as those do float32. On the others that is at most twice.
func IsDataCentre(gpu *driver.Properties) bool {
	return gpu.Arch == 80 || gpu.Arch == 90 || gpu.Arch == 100
}

// WideningPays reports whether a GPU multiplies float64 as fast as exact float32. The H800 and the H20, of the same
// architecture, do not.
func WideningPays(gpu *driver.Properties) bool {
	return gpu.Arch == 90 && (strings.Contains(gpu.Name, "H100") || strings.Contains(gpu.Name, "H200"))
}
