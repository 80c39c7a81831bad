package vec

import "unsafe"

// The products are rounded or fused with their sums as the processor prefers, so these primitives state only their
// accuracy: each is at least as good as adding rounded products one by one.

// The tile that [Product] computes: twelve AVX-512 registers, or the same of AVX2 for each half.
const (
	TileRows  = 6
	TileBytes = 128
)

// chainTerms are summed in a register, one after another. The roundings of equal terms all lean one way, so the error
// can grow in proportion to this.
const chainTerms = 64

// Product adds to a tile of c the product of a, which is TileRows by depth, and b, which is depth by TileBytes. A pitch
// is the elements from row to row, and a's is depth. Each chain of terms is summed from zero, and then added to c.
func Product[T Float](c []T, cPitch int, a, b []T, bPitch, depth int) {
	size := int(unsafe.Sizeof(T(0)))
	width := TileBytes / size
	c, a, b = c[:(TileRows-1)*cPitch+width], a[:TileRows*depth], b[:(depth-1)*bPitch+width]
	if routine := simd.product[TypeOf[T]()]; routine != nil {
		for done := 0; done < width; {
			done += routine(address(c[done:]), cPitch*size, address(a), address(b[done:]), bPitch*size, depth)
		}
		return
	}
	for first := 0; first < depth; first += chainTerms {
		addChain(c, cPitch, a[first:], depth, b[first*bPitch:], bPitch, min(chainTerms, depth-first))
	}
}

func addChain[T Float](c []T, cPitch int, a []T, aPitch int, b []T, bPitch, terms int) {
	for row := 0; row < TileRows; row += 2 {
		upper, lower := a[row*aPitch:][:terms], a[(row+1)*aPitch:][:terms]
		for col := 0; col < TileBytes/int(unsafe.Sizeof(T(0))); col += 4 {
			var u0, u1, u2, u3, l0, l1, l2, l3 T
			for i, u := range upper {
				l, y := lower[i], (*[4]T)(b[i*bPitch+col:])
				u0, u1, u2, u3 = u0+u*y[0], u1+u*y[1], u2+u*y[2], u3+u*y[3]
				l0, l1, l2, l3 = l0+l*y[0], l1+l*y[1], l2+l*y[2], l3+l*y[3]
			}
			u, l := (*[4]T)(c[row*cPitch+col:]), (*[4]T)(c[(row+1)*cPitch+col:])
			*u, *l = [4]T{u[0] + u0, u[1] + u1, u[2] + u2, u[3] + u3}, [4]T{l[0] + l0, l[1] + l1, l[2] + l2, l[3] + l3}
		}
	}
}

// Dot returns the sum of a[i] * b[i], in an order that depends only on the length.
func Dot[T Float](a, b []T) (sum T) {
	i, b := 0, b[:len(a)]
	if run := chainTerms * TileBytes / int(unsafe.Sizeof(sum)); len(a) > run { // a chain for each of the assembly's lanes
		for ; i < len(a); i += run {
			sum += Dot(a[i:min(i+run, len(a))], b[i:])
		}
		return sum
	}
	if len(a) >= shortRun {
		if routine := simd.dot[TypeOf[T]()]; routine != nil {
			done, bulk := routine(address(a), address(b), len(a))
			i, sum = done, T(bulk)
		}
	}
	for i < len(a) {
		var chain T
		for end := min(i+chainTerms, len(a)); i < end; i++ {
			chain += a[i] * b[i]
		}
		sum += chain
	}
	return sum
}

// AddDots adds to each of dst the product of a with a row of b. The rows are pitch bytes apart, and the order of a sum
// depends only on its length.
func AddDots[T Float](dst, a []T, b unsafe.Pointer, pitch int) {
	const vectorBytes = 32
	bytes := len(a) * int(unsafe.Sizeof(a[0]))
	if routine := simd.dots[TypeOf[T]()]; routine != nil && bytes <= chainTerms*vectorBytes && len(dst) > 0 {
		routine(address(dst), address(a), b, pitch, len(dst), bytes&-vectorBytes, &smallMasks[(SmallStripBytes-bytes%vectorBytes)/4])
		return
	}
	for row := range dst {
		dst[row] += Dot(a, View[T](unsafe.Add(b, row*pitch), len(a)))
	}
}

// ScaledRuns is the number of runs that [AddScaled] takes. Memory delivers several streams sooner than one.
const ScaledRuns = 4

// AddScaled adds to dst[i] the sum over r of factors[r] * runs[r][i]. Cutting the runs at a multiple of
// [TileBytes] changes no result.
func AddScaled[T Float](dst []T, runs [ScaledRuns][]T, factors [ScaledRuns]T) {
	i, n := 0, len(dst)
	a, b, c, d := runs[0][:n], runs[1][:n], runs[2][:n], runs[3][:n]
	p, q, r, s := factors[0], factors[1], factors[2], factors[3]
	if routine := simd.addScaled[TypeOf[T]()]; routine != nil {
		i = routine(address(dst), address(a), address(b), address(c), address(d), n, float64(p), float64(q), float64(r), float64(s))
	}
	for ; i < n; i++ {
		dst[i] += p*a[i] + q*b[i] + r*c[i] + s*d[i]
	}
}
