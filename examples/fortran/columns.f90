! The functions of emulator.h, as Fortran sees them.
module emulator
  use, intrinsic :: iso_c_binding
  implicit none

  interface
    type(c_ptr) function emulator_create() bind(c)
      import
    end function

    subroutine emulator_destroy(instance) bind(c)
      import
      type(c_ptr), value :: instance
    end subroutine

    type(c_ptr) function emulator_error(instance) bind(c)
      import
      type(c_ptr), value :: instance
    end function

    integer(c_int) function emulator_forward(instance, x, x_sizes, y, y_sizes) bind(c)
      import
      type(c_ptr), value :: instance
      real(c_double), intent(in) :: x(*)
      integer(c_int64_t), intent(in) :: x_sizes(2)
      type(c_ptr), intent(out) :: y
      integer(c_int64_t), intent(out) :: y_sizes(2)
    end function

    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  ! PyTorch's x[column, feature] is x(feature, column) here, so only the sizes are reversed.
  subroutine predict(instance, x, y)
    type(c_ptr), intent(in) :: instance
    real(c_double), intent(in) :: x(:, :)
    real(c_double), pointer, intent(out) :: y(:, :)
    integer(c_int64_t) :: x_sizes(2), y_sizes(2)
    type(c_ptr) :: elements
    character(kind=c_char), pointer :: message(:)

    x_sizes = [size(x, 2), size(x, 1)]
    if (emulator_forward(instance, x, x_sizes, elements, y_sizes) /= 0) then
      call c_f_pointer(emulator_error(instance), message, [strlen(emulator_error(instance))])
      print *, message
      error stop
    end if
    call c_f_pointer(elements, y, y_sizes(2:1:-1))
  end subroutine
end module

program columns
  use emulator
  implicit none
  type(c_ptr) :: network
  real(c_double) :: x(4, 5)
  real(c_double), pointer :: y(:, :)
  integer :: i

  network = emulator_create()
  if (.not. c_associated(network)) error stop "no memory, or a lesser processor"
  x = reshape([(0.1_c_double * i, i = 1, size(x))], shape(x))
  call predict(network, x, y)
  print '(2f18.12)', y
  call emulator_destroy(network)
end program
