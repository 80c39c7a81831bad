// Package decoder runs a language model's token loop: continuous batching over a paged cache, with chunked prefill.
package decoder

import (
	"encoding/json"
	"fmt"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/program"
	"gokern/gokern/internal/tensor"
)

type array = program.Array

// model is the Description of python/gokern/_decoder/_description.py, which explains the fields. What is None there is zero here.
type model struct {
	Embedding      array
	EmbeddingScale float64 `json:"embedding_scale"`
	Heads          int64
	KVHeads        int64 `json:"kv_heads"`
	HeadDim        int64 `json:"head_dim"`
	Blocks         []block
	FinalNorm      norm `json:"final_norm"`
	Head           linear
	Softcap        float64

	widestMLP, widestMerged int64 // the most inputs of a Down, and outputs of a GateUp that is not one gated product
	widestCodes             int64
	mostExperts, mostChosen int64
}

type block struct {
	InputNorm         norm `json:"input_norm"`
	QKV               []linear
	QNorm             norm `json:"q_norm"`
	KNorm             norm `json:"k_norm"`
	Rotary            struct{ Cos, Sin array }
	Scale, Softcap    float64
	Window            int64
	Sinks             array
	Output            linear
	PostAttentionNorm norm     `json:"post_attention_norm"`
	MLPNorm           norm     `json:"mlp_norm"`
	GateUp            []linear `json:"gate_up"` // one only if that cannot be split
	Activation        string
	Down              linear
	PostMLPNorm       norm `json:"post_mlp_norm"`
	Mixture           *mixture

	inner int64 // the inputs of Down, unless there is a Mixture
}

// linear is a layer as package projections takes it. It is quantised if it has a Format.
type linear struct {
	Weight, Order array
	Format        string
	Bias          array
	FP8Input      fp8Input `json:"fp8_input"`
}

type norm struct {
	Weight      array
	Eps, Offset float64
}

func (n norm) present() bool { return n.Weight.Present() }

func (m *model) element() tensor.DType { return m.Embedding.Type }
func (m *model) vocabulary() int64     { return m.Embedding.Shape[0] }

// readModel checks only what the layout of a step depends on. The operations check the rest, before any of them runs.
func readModel(text string) (*model, error) {
	m := new(model)
	if err := json.Unmarshal([]byte(text), m); err != nil {
		return nil, fault.New(fault.Type, "the model's description cannot be read: %v", err)
	}
	if t := m.element(); t != tensor.Float32 && t != tensor.Float16 && t != tensor.BFloat16 {
		return nil, fault.New(fault.Type, "the embedding is %v, but must be float32, float16 or bfloat16", t)
	}
	if m.Embedding.Rank() != 2 || !m.FinalNorm.present() || min(m.Embedding.Count(), m.Heads, m.KVHeads, m.HeadDim, int64(len(m.Blocks))) < 1 {
		return nil, fault.New(fault.Value, "a model needs a matrix as its embedding, at least one block, a final norm and positive numbers of heads")
	}
	for i := range m.Blocks {
		b := &m.Blocks[i]
		if err := b.complete(); err != nil {
			return nil, fmt.Errorf("blocks[%d]: %w", i, err)
		}
		m.widestMLP, m.widestMerged = max(m.widestMLP, b.inner), max(m.widestMerged, 2*b.inner*ops.Bit(len(b.GateUp) == 1 || !alike(b.GateUp)))
		if b.Mixture != nil {
			m.mostExperts, m.mostChosen = max(m.mostExperts, b.Mixture.experts), max(m.mostChosen, b.Mixture.TopK)
		}
	}
	m.EmbeddingScale, m.widestCodes = rounded(m.EmbeddingScale, m.element()), m.widestFP8()
	return m, nil
}

func (l linear) shape() (tensor.Shape, error) {
	if l.Format == "" {
		return l.Weight.Shape, nil
	}
	return quantized.ShapeOf(l.Weight.Arg(), l.Order.Arg(), ops.Arg{Kind: ops.Text, Text: l.Format})
}

func (b *block) complete() error {
	shape, err := b.Down.shape()
	if err != nil {
		return err
	}
	switch {
	case (len(b.QKV) != 1 && len(b.QKV) != 3) || (len(b.GateUp) != 1 && len(b.GateUp) != 2):
		return fault.New(fault.Value, "qkv has %d layers and gate_up %d, but they must have 1 or 3, and 1 or 2", len(b.QKV), len(b.GateUp))
	case !b.InputNorm.present() || !b.MLPNorm.present():
		return fault.New(fault.Value, "input_norm and mlp_norm must be given")
	case b.Mixture != nil:
		return b.completeMixture()
	case len(shape) != 2 || shape[1] == 0:
		return fault.New(fault.Value, "down has shape %v, but must be (outputs, inputs)", shape)
	case b.Activation != "silu" && b.Activation != "gelu" && b.Activation != "gelu_tanh":
		return fault.New(fault.Value, `activation is %q, but must be "silu", "gelu" or "gelu_tanh"`, b.Activation)
	}
	if b.inner = shape[1]; len(b.GateUp) == 1 {
		return b.splitGateUp()
	}
	return nil
}

// splitGateUp makes two layers of one, unless it is quantised and its halves share a slab.
func (b *block) splitGateUp() error {
	both := b.GateUp[0]
	shape, err := both.shape()
	if err != nil {
		return err
	}
	if len(shape) != 2 || shape[0] != 2*b.inner || (both.Bias.Present() && both.Bias.Count() != 2*b.inner) {
		return fault.New(fault.Value, "gate_up's weight has shape %v, but it and any bias must have %d outputs", shape, 2*b.inner)
	}
	format, stored := quantized.HalfFormat(both.Format), both.Weight.Shape[0]/2 // rows or slabs
	half := func(i int64) linear {
		return linear{both.Weight.Slice(0, i*stored, (i+1)*stored), both.Order, format, both.Bias.Slice(0, i*b.inner, (i+1)*b.inner), both.FP8Input}
	}
	if both.Format == "" || format != "" {
		b.GateUp = []linear{half(0), half(1)}
	}
	return nil
}

func rounded(value float64, t tensor.DType) float64 {
	var converter cpu.Converter[float32]
	run, narrow := []float32{float32(value)}, new(uint32)
	place := cpu.Matrix{Span: cpu.Span{Data: unsafe.Pointer(narrow), Col: t.Size()}, Type: t, Rows: 1, Cols: 1}
	converter.Store(place, run)
	converter.Load(run, place)
	return float64(run[0])
}
