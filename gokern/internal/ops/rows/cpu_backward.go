package rows

import (
	"math"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The places of a backward pass's arrays in a call of [cpu.Rows], beside cpuOut, cpuX and cpuWeight.
const (
	cpuGrad        = cpuSum
	cpuGradSum     = cpuResidual
	cpuNormalisers = cpuBias
)

func (j backwardJob) onCPU(m ops.Memory) error {
	out, x, grad, number := m.Array(j.out), m.Array(j.x), m.Array(j.grad), hostNumber(m, j.number)
	if j.takesDim() {
		return softmaxBackwardCPU(out, grad, x, j.axis, number, j.name == "log_softmax_backward")
	}
	arrays := normGradArrays{
		out: out, weightGrad: hostArray(m, j.weightGrad), biasGrad: hostArray(m, j.biasGrad),
		grad: grad, x: x, gradSum: hostArray(m, j.gradSum), weight: hostArray(m, j.weight),
	}
	return normBackwardCPU(arrays, number, j.name == "layer_norm_backward")
}

// hostArray returns v's array, which has nil Data if v is absent.
func hostArray(m ops.Memory, v ops.View) cpu.Array {
	if !present(v) {
		return cpu.Array{}
	}
	return m.Array(v)
}

func hostNumber(m ops.Memory, number ops.Arg) float64 {
	bits := *(*uint64)(m.Address(number.View))
	return math.Float64frombits(ops.ConvertNumber(bits, number.Type, tensor.Float64))
}
