package experts

import (
	"math"
	"slices"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// oai is gpt-oss's gate * sigmoid(alpha * gate) * (up + 1).
const oai = "swiglu_oai"

var (
	gateParams = []ops.Param{
		{Name: "activation", Role: ops.Word, Choices: slices.Concat(matmul.ActivationParam.Choices, []string{oai})},
		{Name: "interleaved", Role: ops.Flag}, {Name: "alpha", Role: ops.Scalar}, {Name: "limit", Role: ops.Scalar, Optional: true},
	}
	sampleGate = []ops.Arg{samples.Text("silu"), samples.Setting(0), ops.Constant(1), samples.None}
)

// gate is the formula between an expert's two layers.
type gate struct {
	activation   string
	interleaved  bool
	alpha, limit ops.Arg
}

func readGate(args []ops.Arg) gate { return gate{args[0].Text, args[1].Int == 1, args[2], args[3]} }

// plain returns the activation that oai scales, and any other as it is.
func (g gate) plain() string {
	if g.activation == oai {
		return "silu"
	}
	return g.activation
}

// config returns the arguments of Gate, in kernels/experts/gate.cuh, but for the type. The zero gate stands in for none.
func (g gate) config(t tensor.DType) ops.Config {
	return ops.Config{
		"Activation": matmul.ActivationFormula(g.plain(), t), "Oai": g.activation == oai, "Clamped": g.limit.IsNumber(), "Interleaved": g.interleaved,
	}
}

func (g gate) params(t tensor.DType) *ops.Params {
	return new(ops.Params).Number("alpha", g.alpha.OrZero(), t.Compute()).Number("limit", g.limit.OrZero(), t.Compute())
}

// hostGate is a gate with its numbers, for rows in T.
type hostGate[T vec.Float] struct {
	gate
	scale, most T
}

func onHost[T vec.Float](m ops.Memory, g gate) hostGate[T] {
	h := hostGate[T]{g, 1, T(math.Inf(1))}
	if g.activation == oai {
		h.scale = T(m.Float(g.alpha))
	}
	if g.limit.IsNumber() {
		h.most = T(m.Float(g.limit))
	}
	return h
}

// places returns where a row of twice the width has an output's gate and up.
func (g gate) places(output, width int) (int, int) {
	if g.interleaved {
		return 2 * output, 2*output + 1
	}
	return output, width + output
}

// factors sets gates and ups to the clamped inputs of the outputs from first on, and activated to the former's activations.
func (g hostGate[T]) factors(gates, ups, activated, row []T, first int) {
	for i := range gates {
		a, b := g.places(first+i, len(row)/2)
		gates[i], ups[i] = min(row[a], g.most), min(max(row[b], -g.most), g.most)
	}
	if g.activation != oai {
		copy(activated, gates)
		var spare [gateRun]T
		matmul.Activate(g.activation, activated, spare[:len(gates)])
		return
	}
	for i, x := range gates {
		activated[i], ups[i] = -g.scale*x, ups[i]+1
	}
	vec.Exp(activated, activated)
	for i, x := range gates {
		activated[i] = x / (1 + activated[i])
	}
}

// gateRun is the most outputs that factors takes.
const gateRun = 512

// eachRun visits a row's outputs a run at a time, with their factors.
func (g hostGate[T]) eachRun(w *worker[T], row []T, visit func(first int, gates, ups, activated []T)) {
	for first := 0; first < len(row)/2; first += gateRun {
		count := min(len(row)/2-first, gateRun)
		gates, ups, activated := w.factors[0][:count], w.factors[1][:count], w.factors[2][:count]
		g.factors(gates, ups, activated, row, first)
		visit(first, gates, ups, activated)
	}
}

// derivative returns that of the activation.
func (g hostGate[T]) derivative(gate T) T {
	x := float64(g.scale * gate)
	u, slope := x, 1.0 // of the sigmoid's argument
	switch g.activation {
	case "relu":
		return T(ops.Bit(!(x <= 0)))
	case "gelu":
		return T(math.Erfc(-x/math.Sqrt2)/2 + x*math.Exp(-x*x/2)/(math.Sqrt2*math.SqrtPi))
	case "gelu_tanh":
		const linear, cubic = 2 * math.Sqrt2 / math.SqrtPi, 0.044715
		near := min(max(x, -30), 30) // beyond, the sigmoid is flat and the cube could be infinite
		u, slope = linear*near*(1+cubic*near*near), linear*(1+3*cubic*near*near)
	}
	upper, lower := 1/(1+math.Exp(-u)), 1/(1+math.Exp(u))
	return T(upper + upper*lower*x*slope)
}
