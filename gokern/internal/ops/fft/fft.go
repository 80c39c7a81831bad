// Package fft holds the Fourier transforms. They are cuFFT's on a GPU and Stockham's algorithm on the CPU.
package fft

import (
	"cmp"
	"math"
	"slices"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// The operations. Their samples reach the kernels that pad, convert and scale round cuFFT.
var (
	FFT   = fourier{kind: ops.ComplexToComplex}.op("fft", oneAxis, spectra, samples.Setting(512), last)
	IFFT  = fourier{kind: ops.ComplexToComplex, inverse: true}.op("ifft", oneAxis, samples.Array(tensor.BFloat16, 64, 256), none, last)
	RFFT  = fourier{kind: ops.RealToComplex}.op("rfft", oneAxis, samples.Array(tensor.Float32, 64, 256), none, last)
	IRFFT = fourier{kind: ops.ComplexToReal, inverse: true}.op("irfft", oneAxis, samples.Array(tensor.Complex128, 64, 257), none, last)
	FFT2  = fourier{kind: ops.ComplexToComplex}.op("fft2", twoAxes, spectra, none, none, first, last)
	IFFT2 = fourier{kind: ops.ComplexToComplex, inverse: true}.op("ifft2", twoAxes, spectra, none, none, first, last)
)

var spectra, none, first, last = samples.Array(tensor.Complex64, 64, 257), samples.None, samples.Setting(0), samples.Setting(-1)

// The parameters between x and norm: the lengths, then their axes.
var (
	oneAxis = []ops.Param{{Name: "n", Role: ops.Size, Optional: true}, {Name: "dim", Role: ops.Axis}}
	twoAxes = []ops.Param{
		{Name: "s0", Role: ops.Size, Optional: true, Shown: "s[0]"}, {Name: "s1", Role: ops.Size, Optional: true, Shown: "s[1]"},
		{Name: "dim0", Role: ops.Axis, Shown: "dim[0]"}, {Name: "dim1", Role: ops.Axis, Shown: "dim[1]"},
	}
)

const cufft ops.Variant = "cufft"

type fourier struct {
	kind     ops.TransformKind
	inverse  bool
	settings []string
}

// job is one call.
type job struct {
	fourier
	x       ops.View
	axes    []int
	lengths tensor.Shape // x's, with each transform's own along its axis
	power   float64      // the result is divided by the transforms' lengths to this power
}

// op declares a transform, with a sample call that lacks its norm.
func (f fourier) op(name string, settings []ops.Param, sample ...ops.Arg) *ops.Op {
	for _, p := range settings {
		f.settings = append(f.settings, cmp.Or(p.Shown, p.Name))
	}
	x := ops.Param{Name: "x", Types: tensor.DTypes.And(tensor.Complex64, tensor.Complex128)}
	if f.kind == ops.RealToComplex {
		x = ops.Param{Name: "x", Wanted: "real: one of " + tensor.DTypes.String() + "; fft takes complex arrays"}
	}
	norm := ops.Param{Name: "norm", Role: ops.Word, Optional: true, Choices: []string{"backward", "forward", "ortho"}}
	return ops.Register(&ops.Op{
		Name: name, Family: "fft", Params: slices.Concat([]ops.Param{x}, settings, []ops.Param{norm}),
		Results: []ops.Result{{Name: "out"}}, Refine: f.layOut, Variants: []ops.Variant{cufft}, Library: cufft,
		GPU: func(b *ops.Builder, args []ops.Arg, out []ops.View) error {
			j, err := f.read(args)
			if err == nil {
				j.planGPU(b, out[0])
			}
			return err
		},
		CPU: func(args []ops.Arg, out []ops.View) ops.Task {
			j, _ := f.read(args) // Check has passed them
			return func(m ops.Memory) error { return j.runCPU(m.Array(out[0]), m.Array(j.x)) }
		},
		Samples: func(add func(...ops.Arg)) { add(append(sample, none)...) },
	})
}

func (f fourier) read(args []ops.Arg) (j job, err error) {
	x, count := args[0].View, len(f.settings)/2
	j = job{fourier: f, x: x, lengths: slices.Clone(x.Shape)}
	if x.Rank() < count {
		return j, fault.New(fault.Value, "x has shape %v, but needs at least %d dimension(s) to transform", x.Shape, count)
	}
	for i := range count {
		axis, err := args[1+count+i].Axis(f.settings[count+i], x.Rank())
		if err != nil {
			return j, err
		}
		if slices.Contains(j.axes, axis) {
			return j, fault.New(fault.Value, "dim names axis %d twice, but must name two different axes", axis)
		}
		j.axes = append(j.axes, axis)
		if j.lengths[axis], err = j.length(f.settings[i], args[1+i], axis); err != nil {
			return j, err
		}
	}
	j.power = f.norm(args[len(args)-1].Text)
	return j, nil
}

func (j job) length(name string, given ops.Arg, axis int) (int64, error) {
	have, least := j.x.Shape[axis], int64(1)
	switch {
	case given.Kind == ops.Int && given.Int >= 1:
		return given.Int, nil
	case given.Kind == ops.Int && (given.Int != -1 || name == "n"): // in s, -1 keeps a length
		return 0, fault.New(fault.Value, "%s is %d, but must be at least 1", name, given.Int)
	case j.kind == ops.ComplexToReal:
		have, least = 2*(have-1), 2
	}
	if have < 1 {
		return 0, fault.New(fault.Value, "x has shape %v, but without %s it needs a length of at least %d along axis %d",
			j.x.Shape, name, least, axis)
	}
	return have, nil
}

func (f fourier) norm(norm string) (power float64) {
	switch norm {
	case "forward":
		return float64(ops.Bit(!f.inverse))
	case "ortho":
		return 0.5
	}
	return float64(ops.Bit(f.inverse))
}

func (f fourier) layOut(args []ops.Arg, spec *ops.Spec) error {
	j, err := f.read(args)
	if err != nil {
		return err
	}
	follows := ops.Broadcasting(j.x.Rank(), j.x.Rank())
	for _, axis := range j.axes {
		follows[axis] = ops.Uncut
	}
	flops := 5 * float64(j.lengths.Count()) * math.Log2(j.points()) // the conventional count
	if j.kind != ops.ComplexToComplex {
		flops /= 2
	}
	spec.Results = []tensor.Layout{j.side(j.kind == ops.ComplexToReal, j.order(j.x.Layout))}
	spec.Flops, spec.Split = int64(flops), &ops.Split{Follows: [][]int{follows}, Keeps: j.axes}
	return nil
}

// side returns a dense layout for what the transform reads or writes: real signals, or else complex ones.
func (j job) side(isReal bool, order []int) tensor.Layout {
	t, shape := tensor.Complex64, slices.Clone(j.lengths)
	if j.x.Type.Part() == tensor.Float64 {
		t = tensor.Complex128
	}
	if isReal {
		t = t.Part()
	} else if j.kind != ops.ComplexToComplex {
		shape[j.axes[0]] = shape[j.axes[0]]/2 + 1
	}
	return tensor.Dense(t, shape, order)
}

// order returns a layout's axes as they lie in memory, but with the transformed ones innermost.
func (j job) order(l tensor.Layout) []int {
	order := tensor.Order(l)
	slices.SortStableFunc(order, func(a, b int) int {
		return int(ops.Bit(slices.Contains(j.axes, a)) - ops.Bit(slices.Contains(j.axes, b)))
	})
	return order
}

// points returns the size of one transform.
func (j job) points() float64 {
	points := 1.0
	for _, axis := range j.axes {
		points *= float64(j.lengths[axis])
	}
	return points
}
