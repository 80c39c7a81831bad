package tensor

import (
	"slices"
	"testing"
)

// visits lists, in sorted order, each index's position along one axis (0 if axis is -1) followed by
// its offset in each of two arrays.
func visits(shape Shape, axis int, a, b []int64) [][3]int64 {
	along := make([]int64, len(shape))
	if axis >= 0 {
		along[axis] = 1
	}
	var all [][3]int64
	inA, inB := offsets(shape, a), offsets(shape, b)
	for i, position := range offsets(shape, along) {
		all = append(all, [3]int64{position, inA[i], inB[i]})
	}
	slices.SortFunc(all, func(x, y [3]int64) int { return slices.Compare(x[:], y[:]) })
	return all
}

func TestWalksVisitEveryIndexOnce(t *testing.T) {
	rng := newRand()
	for range trials {
		shape := randomShape(rng, 0)
		a, b, keep := randomView(rng, shape), randomLayout(rng, shape), rng.IntN(len(shape)+1)-1
		want := visits(shape, keep, a.Strides, b.Strides)
		walk := WalkKeeping(keep, a, b)
		for _, w := range []Walk{walk.WithInnermost(rng.IntN(walk.Rank())), walk} {
			if !slices.Equal(visits(w.Shape, w.Kept, w.Strides[0], w.Strides[1]), want) || (w.Kept < 0) != (keep < 0) {
				t.Fatalf("%v and %v, keeping %d: %v", a, b, keep, w)
			}
		}
	}
}

func TestWalkFollowsTheFirstArraysMemory(t *testing.T) {
	rng := newRand()
	for range trials {
		shape := randomShape(rng, 1)
		a := randomView(rng, shape)
		w := NewWalk(a, randomLayout(rng, shape))
		if !slices.IsSortedFunc(w.Strides[0], func(x, y int64) int { return int(abs(y) - abs(x)) }) {
			t.Fatalf("%v is walked as %v", a, w)
		}
	}
}

func TestDenseArraysWalkAsOneLoop(t *testing.T) {
	rng := newRand()
	for range trials {
		shape := randomShape(rng, 1)
		order := rng.Perm(len(shape))
		w := NewWalk(Dense(Float32, shape, order), Dense(Uint8, shape, order))
		if w.Rank() != 1 || w.Width() != shape.Count() || w.Inner(0) != 4 || w.Inner(1) != 1 {
			t.Fatalf("%s in order %v is walked as %v", shape, order, w)
		}
	}
}

func TestSequentialByBruteForce(t *testing.T) {
	rng := newRand()
	for range trials {
		shape := randomShape(rng, 1)
		b := randomView(rng, shape)
		w, want := NewWalk(randomView(rng, shape), b), true
		for i, offset := range offsets(w.Shape, w.Strides[1]) {
			want = want && offset == int64(i)*b.Type.Size()
		}
		if w.Sequential(1, b.Type.Size()) != want {
			t.Fatalf("%v: want %t", w, want)
		}
	}
}

func TestOrder(t *testing.T) {
	shape := Shape{2, 3, 4}
	rows, columns := Dense(Float32, shape, nil), Dense(Float32, shape, []int{2, 1, 0})
	vector := Dense(Float32, Shape{4}, nil).BroadcastTo(shape)
	for name, c := range map[string]struct {
		layouts []Layout
		want    []int
	}{
		"permuted":              {[]Layout{Dense(Uint8, shape, []int{1, 2, 0})}, []int{1, 2, 0}},
		"the first decides":     {[]Layout{columns, rows}, []int{2, 1, 0}},
		"a broadcast defers":    {[]Layout{vector, columns}, []int{2, 1, 0}},
		"row-major when silent": {[]Layout{vector}, []int{0, 1, 2}},
	} {
		if got := Order(c.layouts...); !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
