package loss

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/tensor"
)

// sums is a matrix that is a sum of products, one for each chunk. A 16-bit one is summed in float32, and rounded by the last.
//
// To save scratch, the float32 sums of its first third lie in its own last two thirds, which the last chunk writes after it
// has read them.
type sums struct {
	name  string
	out   ops.View
	bands []ops.View // the sums of out's rows, in order
}

// bandGrain is the rows of the tallest cluster of tiles.
const bandGrain = 256

// borrowed returns how many rows have their sums within out.
func borrowed(out ops.View) int64 {
	if out.Phase != 0 || out.Strides[1] != out.Type.Size() || out.Strides[0] != out.Shape[1]*out.Type.Size() {
		return 0
	}
	return out.Shape[0] / 3 / bandGrain * bandGrain
}

// sumsBytes returns what the sums take beyond a result of the operands' type.
func sumsBytes(out ops.View, operands tensor.DType) int64 {
	switch {
	case out.Type != operands:
		return out.Bytes()
	case out.Type == out.Type.Compute():
		return 0
	}
	return (out.Shape[0] - borrowed(out)) * out.Shape[1] * 4
}

func newSums(e backEnd, name string, out ops.View, several bool) sums {
	switch {
	case !out.Present() || out.Count() == 0:
		return sums{}
	case !several || out.Type == out.Type.Compute():
		return sums{name, out, []ops.View{out}}
	}
	s, inside, width := sums{name: name, out: out}, borrowed(out), out.Shape[1]
	if inside > 0 {
		s.bands = append(s.bands, out.Moved(inside*out.Strides[0]).With(tensor.Dense(tensor.Float32, tensor.Shape{inside, width}, nil)))
	}
	s.bands = append(s.bands, e.scratch(tensor.Float32, out.Shape[0]-inside, width))
	return s
}

// add adds a bᵀ.
func (s sums) add(e backEnd, a, b ops.View, first, last bool) {
	var lo int64
	for _, band := range s.bands {
		hi := lo + band.Shape[0]
		p := matmul.Partial{Name: s.name, Out: band, A: slice(a, lo, hi), B: b}
		if !first {
			p.Sums = band
		}
		if last {
			p.Out = slice(s.out, lo, hi)
		}
		e.product(p)
		lo = hi
	}
}
