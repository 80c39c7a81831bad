package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// Im2col is a convolution's input as operand A of an implicit GEMM, as in kernels/matmul/im2col.cuh. Pairs of numbers are by
// height and width.
type Im2col struct {
	Images   ops.View // (n, channels, h, w), with dense channels; for tensor cores, aligned to 16 bytes
	Groups   int64
	Channels int64 // that the weights have for each tap; more than a group of the images only with TMA

	Precision ops.Precision // of float32 on tensor cores, which if [ops.Exact] multiply it as float64

	Result, Filter, Stride, Padding, Dilation [2]int64
}

func (p *Im2col) params() *ops.Params {
	x := p.Images
	return new(ops.Params).Divisor("columns", p.Result[1]).Divisor("rows", p.Result[0]).Divisor("channels", p.Channels).Divisor("filter_width", p.Filter[1]).
		Int("height", x.Shape[2]).Int("width", x.Shape[3]).Stride("image_stride", x, 0).Stride("row_stride", x, 2).Stride("column_stride", x, 3).
		Int("stride", p.Stride[:]...).Int("padding", p.Padding[:]...).Int("dilation", p.Dilation[:]...)
}

func (p *Im2col) tensorMap(pixels int64) ops.Im2colMap {
	m := ops.Im2colMap{Images: p.Images, Box: [2]int64{swizzleBytes / p.Images.Type.Size(), pixels}, Steps: p.Stride}
	for i := range 2 {
		m.Lower[i], m.Upper[i] = -p.Padding[i], (p.Result[i]-1)*p.Stride[i]-p.Padding[i]-(p.Images.Shape[2+i]-1)
	}
	return m
}

// SuitsTMA reports whether TMA's im2col mode can gather the operand, if its channels are a multiple of 128 bytes.
func (p *Im2col) SuitsTMA(gpu *driver.Properties) bool {
	m := p.tensorMap(1)
	for i := range 2 {
		if min(m.Lower[i], m.Upper[i]) < -128 || m.Upper[i] > 127 || p.Stride[i] > 8 || (p.Filter[i]-1)*p.Dilation[i] > 255 {
			return false
		}
	}
	return gpu.Arch == 90
}

// Convolve plans out = im2col weightᵀ + bias for each group, where out is (groups, pixels, outputs) and weight is dense
// (groups, outputs, taps × channels). bias is like out, or has an Invalid type.
func Convolve(b *ops.Builder, name string, p Im2col, out, weight, bias ops.View, onTensorCores, byTMA bool) error {
	x, size := p.Images, out.Type.Size()
	a := x.With(tensor.Layout{
		Type: x.Type, Shape: tensor.Shape{p.Groups, rows(out), columns(weight)},
		Strides: []int64{x.Shape[1] / p.Groups * size, x.Strides[3], size},
	})
	j := job{name: name, out: out, a: a, b: weight, bias: bias, residual: ops.View{Layout: tensor.Layout{}.BroadcastTo(out.Shape)}, im2col: &p}
	j.tf32x3 = p.Precision == ops.TF32x3
	variant := registerTiled
	if byTMA {
		variant = wgmma
	} else if onTensorCores {
		variant = mma
	}
	j.blocking, _ = j.chooseBlocking(b.GPU, variant, 1)
	return j.planWhole(b, variant)
}

// MultiplyAt plans the same where a is a plain batch of matrices. The precision is what [ops.PrecisionOf] gives.
func MultiplyAt(b *ops.Builder, precision ops.Precision, name string, a, out, weight, bias ops.View) error {
	j := job{name: name, out: out, a: a, b: weight, bias: bias, residual: ops.View{Layout: tensor.Layout{}.BroadcastTo(out.Shape)}}
	j.tf32, j.tf32x3 = precision == ops.TF32, precision == ops.TF32x3
	return j.plan(b, ops.Default)
}
