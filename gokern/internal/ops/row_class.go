package ops

// RowClass rounds a product's rows up to those for which its tiling is chosen, so that a weight needs a kernel for each of at
// most 19 classes from 33 to 2,048 rows, where the best tilings would be up to 60. By Hopper's cost model that loses 1 to 2%
// on average. More rows have only large tiles to choose from.
func RowClass(rows int64) int64 {
	switch {
	case rows > 2048:
		return rows
	case rows <= 32:
		return PowerOfTwo(rows)
	}
	return RoundUp(rows, max(PowerOfTwo(rows)/8, 32))
}

// WithRows returns a batch of matrices with another number of rows, for choosing a tiling. It must not be accessed.
func (v View) WithRows(rows int64) View {
	if v.Present() {
		v.Layout = v.Clone()
		v.Shape[v.Rank()-2] = rows
	}
	return v
}

// ChooseByClass chooses a tiling for the class of a call's rows. The ranking, which is there to be timed, is for the call's own.
func ChooseByClass[T any](rows int64, choose func(rows int64) (T, *Ranking)) (T, *Ranking) {
	best, ranking := choose(RowClass(rows))
	if ranking != nil {
		ranking.Candidates = func(yield func(Candidate) bool) {
			if _, own := choose(rows); own != nil {
				own.Candidates(yield)
			}
		}
	}
	return best, ranking
}
