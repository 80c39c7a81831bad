package vec

import "unsafe"

// TapBytes is the length of the runs in which [AddTaps] works: eight AVX2 registers.
const TapBytes = 256

// AddTaps adds to dst[i] the sum over t of factors[t] * src[starts[t]+i], with the accuracy of [Product]. dst is a positive
// multiple of [TapBytes] long, no start is negative, and last is the largest.
func AddTaps[T Float](dst, src []T, starts []int64, last int64, factors []T) {
	factors, src = factors[:len(starts)], src[:int(last)+len(dst)]
	routine := simd.addTaps[TypeOf[T]()]
	for first := 0; first < len(starts); first += chainTerms {
		chain := starts[first:min(first+chainTerms, len(starts))]
		if routine != nil {
			routine(address(dst), address(src), address(chain), address(factors[first:]), len(chain), len(dst)*int(unsafe.Sizeof(dst[0])))
			continue
		}
		for i := 0; i < len(dst); i += 4 {
			var a, b, c, d T
			for t, start := range chain {
				x, factor := (*[4]T)(src[int(start)+i:]), factors[first+t]
				a, b, c, d = a+factor*x[0], b+factor*x[1], c+factor*x[2], d+factor*x[3]
			}
			dst[i], dst[i+1], dst[i+2], dst[i+3] = dst[i]+a, dst[i+1]+b, dst[i+2]+c, dst[i+3]+d
		}
	}
}

// MostWeighted is the most runs that [WeightedSum] takes, and WeightedBytes the least length of one.
const MostWeighted, WeightedBytes = chainTerms, 64

// WeightedSum sets dst[i] to the sum over t of x[i] * weights[t*pitch+i], plus base[i], where x starts shift bytes after
// runs[t]. dst overlaps nothing.
func WeightedSum[T Float](dst, base []T, runs []*T, shift int64, weights []T, pitch int) {
	base, weights = base[:len(dst)], weights[:(len(runs)-1)*pitch+len(dst)]
	if routine, size := simd.weightedSum[TypeOf[T]()], int(unsafe.Sizeof(dst[0])); routine != nil {
		routine(address(dst), address(base), address(runs), address(weights), len(runs), pitch*size, len(dst)*size, shift)
		return
	}
	clear(dst)
	for t, run := range runs {
		for i, x := range View[T](unsafe.Add(unsafe.Pointer(run), shift), len(dst)) {
			dst[i] += x * weights[t*pitch+i]
		}
	}
	Add(dst, dst, base)
}
