package tensor

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

const trials = 3000

func newRand() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

// randomShape has up to four axes, of lengths from least to 4.
func randomShape(rng *rand.Rand, least int64) Shape {
	shape := make(Shape, rng.IntN(5))
	for i := range shape {
		shape[i] = least + rng.Int64N(5-least)
	}
	return shape
}

// randomView is what slicing, reversing and transposing can make of a dense array.
func randomView(rng *rand.Rand, shape Shape) Layout {
	parent, steps := slices.Clone(shape), make([]int64, len(shape))
	for i := range shape {
		steps[i] = []int64{1, 1, 1, 1, -1, 2, -3}[rng.IntN(7)]
		parent[i] = max(shape[i]-1, 0)*abs(steps[i]) + 1 + rng.Int64N(4)/3
	}
	var order []int
	if rng.IntN(2) == 0 {
		order = rng.Perm(len(shape))
	}
	l := Dense(DTypes[rng.IntN(len(DTypes))], parent, order)
	for i := range shape {
		l.Shape[i], l.Strides[i] = shape[i], l.Strides[i]*steps[i]
	}
	return l
}

// randomLayout is a view, or has any strides at all.
func randomLayout(rng *rand.Rand, shape Shape) Layout {
	l := randomView(rng, shape)
	if rng.IntN(2) == 0 {
		for i := range l.Strides {
			l.Strides[i] = (rng.Int64N(41) - 20) * min(rng.Int64N(5), 1)
		}
	}
	return l
}

// offsets lists every element's offset, in row-major order.
func offsets(shape Shape, strides []int64) []int64 {
	if len(shape) == 0 {
		return []int64{0}
	}
	var all []int64
	inner := offsets(shape[1:], strides[1:])
	for i := range shape[0] {
		for _, offset := range inner {
			all = append(all, i*strides[0]+offset)
		}
	}
	return all
}

func TestShapeString(t *testing.T) {
	for want, shape := range map[string]Shape{"()": {}, "(3,)": {3}, "(0, 7168)": {0, 7168}} {
		if got := shape.String(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestBroadcast(t *testing.T) {
	for _, c := range [][3]Shape{
		{{}, {}, {}}, {{}, {2, 3}, {2, 3}}, {{4, 1}, {3}, {4, 3}}, {{1, 5}, {0, 1}, {0, 5}},
		{{2}, {3}, nil}, {{0}, {2}, nil}, {{3, 2}, {3}, nil},
	} {
		for _, pair := range [][2]Shape{{c[0], c[1]}, {c[1], c[0]}} {
			a, b := slices.Clone(pair[0]), slices.Clone(pair[1])
			if got, ok := Broadcast(a, b); ok != (c[2] != nil) || !slices.Equal(got, c[2]) {
				t.Errorf("%s and %s give %s, %t", pair[0], pair[1], got, ok)
			}
			if !slices.Equal(a, pair[0]) || !slices.Equal(b, pair[1]) {
				t.Errorf("%s or %s was changed", pair[0], pair[1])
			}
		}
	}
}

func TestDerivedLayouts(t *testing.T) {
	l := Dense(Float32, Shape{2, 1, 3}, nil)
	for name, c := range map[string][2]Layout{
		"permuted":  {Dense(Float16, Shape{2, 3, 4}, []int{1, 2, 0}), {Float16, Shape{2, 3, 4}, []int64{2, 16, 4}}},
		"empty":     {Dense(Uint8, Shape{2, 0, 3}, nil), {Uint8, Shape{2, 0, 3}, []int64{3, 3, 1}}},
		"broadcast": {l.BroadcastTo(Shape{5, 2, 4, 3}), {Float32, Shape{5, 2, 4, 3}, []int64{0, 12, 0, 4}}},
		"without":   {l.Without(0), {Float32, Shape{1, 3}, []int64{12, 4}}},
		"receiver":  {l, {Float32, Shape{2, 1, 3}, []int64{12, 12, 4}}},
	} {
		if !reflect.DeepEqual(c[0], c[1]) {
			t.Errorf("%s: got %v, want %v", name, c[0], c[1])
		}
	}
}

func TestBytesCountsABroadcastAxisOnce(t *testing.T) {
	row := Dense(Float32, Shape{3}, nil)
	if full, empty := row.BroadcastTo(Shape{7, 3}).Bytes(), row.BroadcastTo(Shape{0, 3}).Bytes(); full != 12 || empty != 0 {
		t.Errorf("got %d and %d bytes", full, empty)
	}
}

func TestFits(t *testing.T) {
	for _, c := range []struct {
		shape   Shape
		strides []int64
		want    bool
	}{
		{Shape{1<<31 + 1}, []int64{-4}, true},
		{Shape{MaxBytes / 4}, []int64{4}, true},
		{Shape{1, 0}, []int64{math.MinInt64, math.MaxInt64}, true},
		{Shape{-1}, []int64{4}, false},
		{Shape{MaxBytes/4 + 1}, []int64{0}, false},
		{Shape{1 << 32, 1 << 32}, []int64{0, 0}, false},
		{Shape{2}, []int64{math.MinInt64}, false},
		{Shape{5}, []int64{1 << 62}, false},
		{Shape{2, 2}, []int64{MaxBytes, -1}, false},
	} {
		if got := (Layout{Float32, c.shape, c.strides}).Fits(); got != c.want {
			t.Errorf("%s with strides %v: got %t", c.shape, c.strides, got)
		}
	}
}

func TestExtentCountAndAlignmentByBruteForce(t *testing.T) {
	rng := newRand()
	for range trials {
		l := randomLayout(rng, randomShape(rng, 0))
		all := offsets(l.Shape, l.Strides)
		var wantLo, wantHi int64
		if len(all) > 0 {
			wantLo, wantHi = slices.Min(all), slices.Max(all)+l.Type.Size()
			if odd := slices.ContainsFunc(all, func(offset int64) bool { return offset%4 != 0 }); l.StridesDivide(4) == odd {
				t.Fatalf("%v: StridesDivide(4) is %t", l, odd)
			}
		}
		if lo, hi := l.Extent(); lo != wantLo || hi != wantHi || l.Count() != int64(len(all)) {
			t.Fatalf("%v: %d elements in [%d, %d), want %d in [%d, %d)", l, l.Count(), lo, hi, len(all), wantLo, wantHi)
		}
	}
}

func TestMaySelfOverlapByBruteForce(t *testing.T) {
	rng := newRand()
	for range trials {
		shape := randomShape(rng, 0)
		if view := randomView(rng, shape); view.MaySelfOverlap() {
			t.Fatalf("%v is a view of a dense array, but is said to overlap", view)
		}
		l := randomLayout(rng, shape)
		all := slices.Sorted(slices.Values(offsets(l.Shape, l.Strides)))
		for i := 1; i < len(all); i++ {
			if all[i]-all[i-1] < l.Type.Size() && !l.MaySelfOverlap() {
				t.Fatalf("%v overlaps at offset %d", l, all[i])
			}
		}
	}
}

func TestSameElementsByBruteForce(t *testing.T) {
	rng := newRand()
	for range trials {
		shape := randomShape(rng, 1)
		l, m := randomView(rng, shape), randomView(rng, shape)
		want := l.Type.Size() == m.Type.Size() && slices.Equal(offsets(shape, l.Strides), offsets(shape, m.Strides))
		if l.SameElements(m) != want {
			t.Fatalf("%v and %v: want %t", l, m, want)
		}
	}
	if Dense(Uint8, Shape{2}, nil).SameElements(Dense(Uint8, Shape{3}, nil)) {
		t.Error("different shapes have the same elements")
	}
}
